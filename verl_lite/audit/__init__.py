"""Checks tasks and their verifiers before training, and the passes of a run after it."""
