"""Simulates the Sample Mixer: the production scheduler, on a virtual clock and a modelled cluster."""
