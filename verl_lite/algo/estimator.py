"""The seam for advantage estimators: what algorithm.adv_estimator may name, and how it is called.

An estimator that takes a group's `rewards` returns one advantage for each episode, and runs in the controller.
If it takes `turn_rewards`, it returns an array for each episode instead, with an advantage for each turn.
One that takes an episode's `token_rewards` or a critic's `values` returns an advantage for each token, and runs in the
ranks. A critic learns the values plus those advantages, and the actor then gets them whitened over the batch.
"""

import functools
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from verl_lite.algo.group_inputs import GROUP_INPUTS, example_episodes, group_inputs, rewards_of_turns
from verl_lite.config.schema import AlgorithmConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.named_arguments import NamedFunction
from verl_lite.core.plugins import describe_error
from verl_lite.core.trajectory import Episode, Floats

KEY = "algorithm.adv_estimator"
BUILT_IN_ESTIMATORS = {
    "grpo": "verl_lite.algo.estimators.grpo:grpo_advantages",
    "rloo": "verl_lite.algo.estimators.rloo:rloo_advantages",
    "turn_grpo": "verl_lite.algo.estimators.turn_grpo:turn_grpo_advantages",
    "gae": "verl_lite.algo.estimators.gae:gae_advantages",
    "gpg": "verl_lite.algo.estimators.gpg:gpg_advantages",
    "gdpo": "verl_lite.algo.estimators.gdpo:gdpo_advantages",
    "reinforce": "verl_lite.algo.estimators.reinforce:reinforce_advantages",
    "reinforce_plus_plus": "verl_lite.algo.estimators.reinforce_plus_plus:reinforce_plus_plus_advantages",
    "reinforce_plus_plus_baseline": "verl_lite.algo.estimators.reinforce_plus_plus:baseline_advantages",
    "remax": "verl_lite.algo.estimators.remax:remax_advantages",
}
_EPISODE_INPUTS = (*GROUP_INPUTS, "turn_rewards", "batch_rewards")
_TOKEN_INPUTS = ("values", "reward", "token_rewards")


class Estimator(NamedFunction):
    """The run's advantage estimator, built-in or a user's, with its settings."""

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        shared_settings = {
            "algorithm.gamma": algorithm.gamma,
            "algorithm.lam": algorithm.lam,
            "algorithm.norm_adv_by_std_in_grpo": algorithm.norm_adv_by_std_in_grpo,
        }
        super().__init__(
            algorithm.adv_estimator,
            KEY,
            built_ins=BUILT_IN_ESTIMATORS,
            inputs=(*_EPISODE_INPUTS, *_TOKEN_INPUTS, "greedy_reward"),
            shared_settings=shared_settings,
            kwargs=algorithm.adv_kwargs,
            kwargs_key="algorithm.adv_kwargs",
        )
        if self.is_built_in:
            self.name = algorithm.adv_estimator
        self.needs_critic = self.takes("values")
        self.needs_greedy_episode = self.takes("greedy_reward")
        self.credits_tokens = self.needs_critic or self.takes("token_rewards")
        self.credits_turns = self.takes("turn_rewards")
        self.is_whitened: bool = getattr(self.function, "whitened", False)
        own_inputs = set(self.inputs) - {"greedy_reward"}
        if not own_inputs or not own_inputs <= set(_TOKEN_INPUTS if self.credits_tokens else _EPISODE_INPUTS):
            raise UsageError(
                f"{KEY}: {self.name} must take either a group's rewards (and lengths, episodes, turn_rewards or "
                "batch_rewards), or one episode's token_rewards, or a critic's values and one episode's reward"
            )
        if self.is_whitened and self.credits_turns:
            raise UsageError(f"{KEY}: {self.name} gives each turn its own advantage, and those cannot be whitened")

    @functools.cached_property
    def min_group_size(self) -> int:
        """The scored episodes that a group needs: one if a lone episode's advantage follows its reward, else two."""
        if self.credits_tokens:
            return 1
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of the deviation of one number.
                low, high = (self.of_group([reward], example_episodes([reward], [8]))[0] for reward in (0.0, 1.0))
        except UsageError:
            return 2
        return 2 if low == high else 1

    def of_group(self, rewards: ArrayLike, episodes: list[Episode], **context: Any) -> NDArray[np.float64]:
        """Return the advantage of each scored episode of a group. Where turns have their own, it is the first's.

        `context` may have `greedy_reward` and `batch_rewards`. Without the second, the group stands for its batch.
        """
        if self.credits_turns:
            return np.array([of_turns[0] for of_turns in self.of_turns(rewards, episodes, **context)])
        inputs = _group_inputs(rewards, episodes, context)
        return self._advantages(inputs, len(episodes), "episode", f"the rewards {inputs['rewards'].tolist()}")

    def of_turns(self, rewards: ArrayLike, episodes: list[Episode], **context: Any) -> list[NDArray[np.float64]]:
        """Return, for each scored episode of a group, the advantage of each of its turns."""
        inputs = _group_inputs(rewards, episodes, context)
        turn_rewards = list(map(rewards_of_turns, inputs["rewards"], episodes))
        shapes = [of_episode.shape for of_episode in turn_rewards]
        try:
            result = self(**inputs, turn_rewards=turn_rewards)
            advantages = [np.asarray(of_episode, np.float64) for of_episode in result]
        except Exception as error:
            given = _describe_turn_rewards(rewards, episodes)
            raise UsageError(f"{KEY}: {self.name} failed on {given} with {describe_error(error)}") from error
        if [of_episode.shape for of_episode in advantages] != shapes or not np.isfinite(np.hstack(advantages)).all():
            raise UsageError(
                f"{KEY}: {self.name} must return an array for each episode, with a finite number for each turn. "
                f"For {_describe_turn_rewards(rewards, episodes)} it returned {result!r:.200}"
            )
        return advantages

    def of_tokens(
        self, token_rewards: NDArray[np.float64], values: Floats | None = None, greedy_reward: float = 0.0
    ) -> Floats:
        """Return the advantage of each trained token of an episode. `values` are the critic's, if there is one."""
        reward = float(token_rewards.sum())
        inputs: dict[str, Any] = {"token_rewards": token_rewards.copy(), "reward": reward}
        inputs |= {"greedy_reward": greedy_reward, "values": None if values is None else values.copy()}
        # A critic that has diverged gives values that are not finite. The learner counts that, and skips the update.
        must_be_finite = values is None or bool(np.isfinite(values).all())
        advantages = self._advantages(inputs, len(token_rewards), "token", f"the reward {reward}", must_be_finite)
        return advantages.astype(np.float32)

    def _advantages(
        self, inputs: dict[str, Any], count: int, unit: str, given: str, must_be_finite: bool = True
    ) -> NDArray[np.float64]:
        try:
            result = self(**inputs)
            advantages = np.asarray(result, np.float64)
        except Exception as error:
            raise UsageError(f"{KEY}: {self.name} failed on {given} with {describe_error(error)}") from error
        if advantages.shape != (count,) or (must_be_finite and not np.isfinite(advantages).all()):
            raise UsageError(
                f"{KEY}: {self.name} must return {count} finite numbers, one for each {unit}. "
                f"For {given} it returned {result!r:.200}"
            )
        return advantages


def _group_inputs(rewards: ArrayLike, episodes: list[Episode], context: dict[str, Any]) -> dict[str, Any]:
    alone = {"batch_rewards": np.array(rewards, np.float64), "greedy_reward": 0.0}
    return group_inputs(rewards, episodes) | alone | context


def _describe_turn_rewards(rewards: ArrayLike, episodes: list[Episode]) -> str:
    """Compute them anew for a message, since the estimator may have changed those that it was given."""
    turn_rewards = map(rewards_of_turns, np.array(rewards, np.float64), episodes)
    return f"the turn rewards {[of_episode.tolist() for of_episode in turn_rewards]!r:.200}"
