"""Group reward-Decoupled Policy Optimization (GDPO): each part of a reward is normalised in its group by itself."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.grpo import grpo_advantages
from verl_lite.algo.group_inputs import reward_figures
from verl_lite.algo.whitening import whitened
from verl_lite.core.trajectory import Episode


@whitened
def gdpo_advantages(
    episodes: list[Episode],
    norm_adv_by_std_in_grpo: bool,
    reward_keys: list[str],
    reward_weights: list[float] | None = None,
) -> NDArray[np.float64]:
    """Return the weighted sum of GRPO's advantages for each of the reward's figures that `reward_keys` names."""
    parts = [grpo_advantages(reward_figures(episodes, key), norm_adv_by_std_in_grpo) for key in reward_keys]
    return np.asarray(np.array(reward_weights or [1.0] * len(parts)) @ np.stack(parts))
