"""Reinforcement learning for language-model agents. The names below are public; the rest is internal."""

from verl_lite.errors import RunError, UsageError
from verl_lite.train import train

__all__ = ["RunError", "UsageError", "train"]
