"""Reinforcement learning for language-model agents.

The names below and those of `verl_lite.guard` and `verl_lite.rollout` are public; the rest is internal.
"""

from verl_lite.agent.environment import Audit, Environment
from verl_lite.agent.simulated_user import SimulatedUser
from verl_lite.agent.tools.marking import tool
from verl_lite.agent.tools.protocol import ToolError
from verl_lite.algo.policy_loss import zero_without_advantage
from verl_lite.algo.whitening import whitened
from verl_lite.api.calls import check, evaluate, train
from verl_lite.api.results import CheckReport, EvalResult, TrainResult
from verl_lite.core.errors import InfraError, RunError, UsageError
from verl_lite.core.step import Step
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Conversation, Episode, Sequence, Verdict
from verl_lite.reward.grading.judge import Judge
from verl_lite.sandbox.protocol import CommandResult, Sandbox

__all__ = [
    "Audit",
    "CheckReport",
    "CommandResult",
    "Conversation",
    "Environment",
    "Episode",
    "EvalResult",
    "InfraError",
    "Judge",
    "RunError",
    "Sandbox",
    "Sequence",
    "SimulatedUser",
    "Step",
    "Task",
    "ToolError",
    "TrainResult",
    "UsageError",
    "Verdict",
    "check",
    "evaluate",
    "tool",
    "train",
    "whitened",
    "zero_without_advantage",
]
