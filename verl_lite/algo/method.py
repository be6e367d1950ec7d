"""A training method is a batch source, an advantage estimator and a loss. This is where a config becomes one.

| Method       | Batch source         | Advantages                  | Loss            |
|--------------|----------------------|-----------------------------|-----------------|
| GRPO         | rollouts             | from the group's rewards    | mimo            |
| PPO          | rollouts             | from a critic's values      | vanilla         |
| Distillation | rollouts or prefixes | from a teacher's log-probs  | mimo or vanilla |
| SFT          | transcripts          | none                        | sft             |

The rest of the code never asks which method runs. It asks what the parts need, such as a critic or a reference.
"""

import functools
from dataclasses import dataclass

from verl_lite.algo.estimator import Estimator
from verl_lite.algo.group_filter import GroupFilter, rejects_equal_groups
from verl_lite.algo.policy_loss import PolicyLoss
from verl_lite.config.schema import Config


@dataclass(frozen=True)
class AdvantageSpec:
    """Where the advantages of one source's episodes come from."""

    name: str  # in the episode log
    estimator: Estimator | None  # None if the reward plays no part
    reward_weight: float = 1.0  # on the estimator's advantages
    teacher: str | None = None  # whose log-probs add an advantage to each token

    @property
    def group_estimator(self) -> Estimator | None:
        """The estimator, if it gives its advantages to whole episodes as soon as their group is scored."""
        return None if self.estimator is None or self.estimator.credits_tokens else self.estimator

    @property
    def min_group_size(self) -> int:
        """The scored episodes that a group needs in order to be trained on."""
        return self.estimator.min_group_size if self.estimator else 1


class Method:
    """A run's loss, estimators and group filter, and the pools that they need. Each is loaded at its first use."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.needs_engines = config.batch_source == "rollouts"
        self.teachers = config.teachers

    @functools.cached_property
    def loss(self) -> PolicyLoss:
        return PolicyLoss(self.config.actor)

    @functools.cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.config.algorithm)

    @functools.cached_property
    def group_filter(self) -> GroupFilter | None:
        config = self.config.algorithm.filter_groups
        return GroupFilter(config) if config.enable else None

    @property
    def needs_critic(self) -> bool:
        return self.estimator.needs_critic

    @property
    def needs_entropy_gradient(self) -> bool:
        """Otherwise the entropy is only logged, and the trainer saves the memory of its gradient."""
        return self.config.actor.entropy_coeff != 0 or self.loss.takes("entropy")

    @property
    def needs_ref_logprobs(self) -> bool:
        has_kl = self.config.actor.kl_loss_coef > 0 or self.config.algorithm.kl_reward_coef > 0
        return has_kl or self.loss.takes("ref_logprobs")

    @property
    def needs_reference_model(self) -> bool:
        """Under LoRA the trainer is its own reference, with its adapters turned off."""
        return self.needs_ref_logprobs and not self.config.model.lora_rank

    @property
    def needs_reference_pool(self) -> bool:
        """The reference pool holds every frozen model: the reference and the teachers."""
        return self.needs_reference_model or bool(self.teachers)

    def advantages_of(self, source: str) -> AdvantageSpec:
        """Return how the episodes of a task's source get their advantages."""
        if not self.needs_engines:
            return AdvantageSpec("sft", estimator=None)
        distill = self.config.source_spec(source).distill
        teacher = distill.teacher_of(source)
        if not teacher:
            return AdvantageSpec(self.estimator.name, self.estimator)
        if not distill.outcome_coef:
            return AdvantageSpec("teacher", estimator=None, teacher=teacher)
        return AdvantageSpec(self.estimator.name, self.estimator, distill.outcome_coef, teacher)

    def adapts_rollout(self, source: str) -> bool:
        """Return whether adaptive rollout applies, which is only where groups with equal rewards are thrown away."""
        is_filtered = rejects_equal_groups(self.config.algorithm.filter_groups)
        uses_rewards = self.advantages_of(source).estimator is not None
        return self.config.rollout.adaptive.enable and is_filtered and uses_rewards

    def trains_without_advantage(self, source: str) -> bool:
        """Return whether an episode of the source adds to the gradient even if its group gave it no advantage."""
        actor = self.config.actor
        if actor.kl_loss_coef or actor.entropy_coeff or not self.loss.is_zero_without_advantage:
            return True
        if self.config.algorithm.sampler_correction.normalise:  # Its tokens count in the mean weight.
            return True
        return self.has_late_advantages(source)

    def has_late_advantages(self, source: str) -> bool:
        """Return whether a model must read the source's episodes before their advantages are final."""
        has_teacher = bool(self.advantages_of(source).teacher)
        return has_teacher or self.estimator.credits_tokens or self.config.algorithm.kl_reward_coef > 0

    def plays_greedy_episode(self, source: str) -> bool:
        """Return whether each training group of the source has one more episode, which is greedy and not trained."""
        estimator = self.advantages_of(source).estimator
        return estimator is not None and estimator.needs_greedy_episode
