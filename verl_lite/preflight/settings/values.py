"""Finds the values that are wrong whatever the other keys say."""

from typing import Any

from verl_lite.algo import estimator, group_filter, policy_loss
from verl_lite.config.keys import leaves
from verl_lite.config.sources import parse_config
from verl_lite.core.plugins import locate_choice
from verl_lite.core.problems import Problems

BUILT_INS = {
    policy_loss.KEY: policy_loss.BUILT_IN_LOSSES,
    estimator.KEY: estimator.BUILT_IN_ESTIMATORS,
    group_filter.KEY: group_filter.BUILT_IN_FILTERS,
}
ENGINES = ("auto", "vllm", "torch")
TRACKERS = ("console", "wandb", "tensorboard")


def value_problems(values: dict[str, Any]) -> list[str]:
    """Return a message for each value of the wrong type or range, and for each name that is no built-in's."""
    problems = Problems()
    with problems.collecting():
        parse_config(values)
    by_key = dict(leaves(values))
    for key, names in (BUILT_INS | {"rollout.name": ENGINES, "trainer.logger": TRACKERS}).items():
        value = by_key.get(key)
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, str):
                with problems.collecting():
                    locate_choice(name, key, names)
    return problems.messages
