"""Pools of Ray actors. No other package imports Ray."""
