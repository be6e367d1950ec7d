"""Runs tests on a model's work so that its code cannot write the verdict. These names are public."""

from verl_lite.guard.planting import is_test_file
from verl_lite.guard.running import Guard, GuardedRun

__all__ = ["Guard", "GuardedRun", "is_test_file"]
