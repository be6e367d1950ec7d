"""Group Policy Gradient (GPG): GRPO's advantages, scaled up for the share of the batch that gives no signal."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.grpo import grpo_advantages


def gpg_advantages(rewards: NDArray[np.float64], batch_rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return A = α·(R − mean(R)). As in verl, 1/α is the share of the batch's episodes whose reward is not 0."""
    alpha = len(batch_rewards) / max(1, int(np.count_nonzero(batch_rewards)))
    return alpha * grpo_advantages(rewards, norm_adv_by_std_in_grpo=False)
