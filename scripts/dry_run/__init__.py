"""Runs the real trainer on fake tensors, to hold the memory plan against something other than itself."""
