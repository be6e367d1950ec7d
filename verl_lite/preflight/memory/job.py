"""A run as the memory plan sees it: its models, its longest row and its engine."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from verl_lite.algo.method import Method
from verl_lite.config.schema import Config, ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.preflight.memory.profile import ModelProfile, ParameterCount
from verl_lite.preflight.memory.rank import RankMemory
from verl_lite.preflight.memory.settings import UpdateSettings
from verl_lite.reward.scorers import pool_key
from verl_lite.rollout.protocol import EngineName


class ProfileCache:
    """Traces each model once, however many plans are tried."""

    def __init__(self) -> None:
        self._known: dict[str, ModelProfile] = {}

    def of(self, config: Config, *, trainable: bool) -> ModelProfile:
        """Return the profile of the model that `config.model` names."""
        key = repr((_without_planned_keys(config.model), config.actor.expert_format, trainable))
        if key not in self._known:
            self._known[key] = ModelProfile(config, trainable=trainable)
        return self._known[key]


@dataclass(frozen=True)
class PlannedJob:
    """What a plan must make room for.

    `limits` has the tokens of the longest context of each source. `engine` is vllm, torch or a plug-in.
    """

    config: Config
    limits: dict[str | None, int]
    engine: EngineName
    profiles: ProfileCache
    longest_validation: int = 0  # tokens of the longest context in validation

    @property
    def uses_vllm(self) -> bool:
        """Whether the engine is vLLM. Any other, such as a plug-in, is planned as the torch engine is."""
        return self.engine == "vllm"

    def rank(
        self, model: ModelProfile, config: Config, settings: UpdateSettings, ranks: int, *, on_gpu: bool
    ) -> RankMemory:
        """Return the memory of one of `ranks` that share a model. It is cached, since a search asks many times."""
        key = model, id(config), settings, ranks, on_gpu
        if key not in self._ranks:
            self._ranks[key] = RankMemory(model, config, settings, ranks, self.longest, on_gpu)
        return self._ranks[key]

    @functools.cached_property
    def method(self) -> Method:
        return Method(self.config)

    @functools.cached_property
    def _ranks(self) -> dict[Hashable, RankMemory]:
        return {}

    @functools.cached_property
    def longest(self) -> int:
        """The tokens of the trainer's longest row. Without engines, the trainer reads the validation tasks too."""
        return max(self.limits.values()) if self.method.needs_engines else self.engine_len

    @property
    def rows_a_step(self) -> int:
        """The episodes of one optimizer step."""
        config = self.config
        return (config.actor.ppo_mini_batch_size or config.data.train_batch_size) * config.rollout.n

    @functools.cached_property
    def engine_len(self) -> int:
        """The tokens of the longest context that is played, in training or in validation."""
        return max(self.longest_validation, *self.limits.values())

    @functools.cached_property
    def actor(self) -> ModelProfile:
        return self.profiles.of(self.config, trainable=True)

    @functools.cached_property
    def critic(self) -> tuple[ModelProfile, Config] | None:
        """The critic's profile and config, if any. It counts as a language model, although its head is smaller."""
        if not self.method.needs_critic:
            return None
        config = self.config.for_critic()
        return self.profiles.of(config, trainable=True), config

    @functools.cached_property
    def references(self) -> list[tuple[ModelProfile, Config]]:
        """The frozen models of the reference pool: the teachers, and the reference for the KL loss."""
        configs = [self.config.for_model(path) for path in self.config.teachers]
        if self.method.needs_reference_model:
            configs.append(self.config)
        return [(self.profiles.of(config, trainable=False), config) for config in configs]

    @functools.cached_property
    def draft(self) -> ModelProfile | None:
        """The small model that drafts tokens in the engines, if there is one."""
        path = self.config.rollout.speculative.draft_path
        return self.profiles.of(self.config.for_model(path), trainable=False) if path else None

    @functools.cached_property
    def models(self) -> list[ModelProfile]:
        """Every model that the trainer's pools hold, the actor first."""
        others = [self.critic, *self.references] if self.critic else self.references
        return [self.actor, *(model for model, _ in others)]

    @functools.cached_property
    def reward_models(self) -> dict[str, list[int]]:
        """For `cpu` and `cuda`, the parameters of each copy of a reward model that a node's scoring processes load."""
        copies: dict[str, list[int]] = {"cpu": [], "cuda": []}
        pools = {pool_key(reward, self.config.reward): reward for reward in self.config.rewards}
        for reward in pools.values():
            if reward.model.path:
                copies[reward.model.device] += [_classifier_parameters(reward.model.path)] * reward.num_workers
        return copies


def _without_planned_keys(model: ModelConfig) -> tuple[object, ...]:
    """Return the settings that decide a profile. Those that the plan chooses are not among them."""
    return model.path, model.lora_rank, model.target_modules, model.load_in_4bit


@functools.cache
def _classifier_parameters(path: str) -> int:
    try:
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(path))
    except (OSError, ValueError) as error:
        raise UsageError(f"reward.model.path: cannot load {path}: {error}") from error
    return ParameterCount.of(model.parameters()).parameters
