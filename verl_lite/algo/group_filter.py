"""The seam for group filters: what algorithm.filter_groups.fn may name, and how it is called.

A filter returns True to train on a group. The sampler replaces any other group with a new draw.
"""

import numpy as np

from verl_lite.algo.group_inputs import GROUP_INPUTS, group_inputs
from verl_lite.config.schema import FilterConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.named_arguments import NamedFunction
from verl_lite.core.plugins import describe_error
from verl_lite.core.trajectory import Episode

KEY = "algorithm.filter_groups.fn"
DEFAULT_FILTER = "varied"
BUILT_IN_FILTERS = {
    DEFAULT_FILTER: "verl_lite.algo.filters.varied:has_varied_rewards",
    "varied_metric": "verl_lite.algo.filters.varied_metric:has_varied_metric",
}


def rejects_equal_groups(config: FilterConfig) -> bool:
    """Return whether the default filter is on, which throws away a group whose rewards are all equal."""
    return config.enable and config.fn == DEFAULT_FILTER


class GroupFilter(NamedFunction):
    """The run's group filter, built-in or a user's, with its settings."""

    def __init__(self, config: FilterConfig) -> None:
        super().__init__(
            config.fn,
            KEY,
            built_ins=BUILT_IN_FILTERS,
            inputs=(*GROUP_INPUTS, "advantages"),
            shared_settings={},
            kwargs=config.kwargs,
            kwargs_key="algorithm.filter_groups.kwargs",
        )

    def keeps(self, rewards: list[float], episodes: list[Episode], advantages: list[float] | None) -> bool:
        """Return whether to train on a group. `advantages` is None where a critic gives them later."""
        inputs = group_inputs(rewards, episodes)
        try:
            result = self(**inputs, advantages=None if advantages is None else np.array(advantages))
            answer = np.asarray(result)  # The result may be a bool of Python, NumPy or torch.
        except Exception as error:
            raise UsageError(
                f"{KEY}: {self.name} failed on the rewards {rewards} with {describe_error(error)}"
            ) from error
        if answer.shape or answer.dtype != np.bool_:
            raise UsageError(f"{KEY}: {self.name} must return True to keep a group or False, not {result!r:.200}")
        return bool(answer)
