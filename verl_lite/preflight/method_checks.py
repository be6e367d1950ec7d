"""Refuses keys that the run's loss, estimator, teachers or adapters would ignore, or cannot work with."""

import dataclasses
import logging

from verl_lite.algo.group_filter import BUILT_IN_FILTERS, DEFAULT_FILTER
from verl_lite.algo.method import Method
from verl_lite.algo.rejection_rules import rejection_rules
from verl_lite.config.defaults import default_config
from verl_lite.config.schema import AlgorithmConfig, Config, SamplerCorrectionConfig, SourceSpec
from verl_lite.config.sources import naming_source
from verl_lite.core.errors import UsageError
from verl_lite.core.problems import Problems

log = logging.getLogger(__name__)
_INPUTS_OF_ROLLOUTS = ("advantages", "sampler_logprobs")


def refuse_mismatches(method: Method) -> None:
    """Make the checks that need no torch. Those of the loss do, and are in `refuse_loss_mismatches`."""
    config = method.config
    problems = Problems()
    checks = (_check_estimator, _check_filter, _check_adaptive_rollout, _check_late_credit, _check_scaling, _check_lora)
    for check in (*checks, _check_sampler_correction):
        with problems.collecting():
            check(method)
    for name, source in config.source_specs.items():
        with problems.collecting(), naming_source(config, name):
            _check_teacher(source, config.algorithm)
    problems.raise_any()
    if config.teachers and config.actor.loss_agg_mode != "seq-mean-token-mean" and config.rollout.n > 1:
        log.info("MiMo distils with actor.loss_agg_mode=seq-mean-token-mean, as preset=mopd does.")


def refuse_loss_mismatches(method: Method) -> None:
    """Refuse a loss that does not fit the other keys. Loading the loss imports torch."""
    config = method.config
    loss = method.loss
    if config.actor.policy_loss.retune.enable and not loss.takes("positive_bounds"):
        raise UsageError(
            "actor.policy_loss.retune.enable needs actor.policy_loss.loss_mode=mimo, or a loss that takes its bounds"
        )
    if config.ref.n_devices and not method.needs_reference_pool:
        raise UsageError("ref.n_devices needs a reference pool: distill.teacher, or actor.kl_loss_coef without LoRA")
    correction = config.algorithm.sampler_correction
    if correction.bypass and not loss.takes("old_logprobs"):
        raise UsageError(
            f"algorithm.sampler_correction.bypass needs a loss that takes old_logprobs, unlike {loss.name}"
        )
    if _has_own_weights(correction) and loss.takes("sampler_logprobs"):
        raise UsageError(
            f"{loss.name} corrects for the sampler itself, so of algorithm.sampler_correction only reject applies"
        )
    if not method.needs_engines:
        for name in _INPUTS_OF_ROLLOUTS:
            if loss.takes(name):
                raise UsageError(f"{loss.key}: {loss.name} takes {name}, which transcripts do not have")
    elif not loss.takes("advantages"):
        if method.estimator.credits_tokens or method.teachers:
            raise UsageError(
                f"{loss.key}: {loss.name} takes no advantages, "
                "so a critic or a teacher would do nothing, and neither would an estimator for tokens"
            )
        log.warning("%s: %s takes no advantages, so the rewards do not affect the gradient.", loss.key, loss.name)


def _check_estimator(method: Method) -> None:
    config = method.config
    estimator = method.estimator
    algorithm = config.algorithm
    defaults = default_config({})
    least = max(method.advantages_of(source).min_group_size for source in config.weights)
    if config.rollout.n < least:
        name = estimator.name.upper() if estimator.is_built_in else estimator.name
        raise UsageError(f"rollout.n must be at least {least}: {name} compares the episodes of a group")
    if algorithm.norm_adv_by_std_in_grpo and not estimator.takes("norm_adv_by_std_in_grpo"):
        raise UsageError(
            "algorithm.norm_adv_by_std_in_grpo needs algorithm.adv_estimator=grpo, or an estimator that takes it"
        )
    for name in ("gamma", "lam"):
        if getattr(algorithm, name) != getattr(defaults.algorithm, name) and not estimator.takes(name):
            raise UsageError(f"algorithm.{name} needs algorithm.adv_estimator=gae, or an estimator that takes {name}")
    has_critic_keys = config.critic != defaults.critic or config.trainer.critic_warmup
    if has_critic_keys and not estimator.needs_critic:
        raise UsageError(
            "critic.* and trainer.critic_warmup need algorithm.adv_estimator=gae, or an estimator that takes values"
        )


def _check_filter(method: Method) -> None:
    config = method.config
    keys = config.algorithm.filter_groups
    is_default = keys.fn == DEFAULT_FILTER
    if not keys.enable:
        if keys.kwargs or keys.fn not in BUILT_IN_FILTERS:
            raise UsageError("algorithm.filter_groups.fn and its kwargs need algorithm.filter_groups.enable=true")
        return
    uses_rewards = any(method.advantages_of(source).estimator for source in config.weights)
    if not (uses_rewards or is_default):
        raise UsageError(
            "algorithm.filter_groups.fn judges rewards, which count only if distill.outcome_coef is above 0"
        )
    if uses_rewards and keys.fn in BUILT_IN_FILTERS and config.rollout.n == 1:
        raise UsageError("with rollout.n=1 every group has equal rewards: set algorithm.filter_groups.enable=false")
    estimator = method.estimator
    if (
        uses_rewards
        and is_default
        and estimator.is_built_in
        and estimator.min_group_size == 1
        and not method.needs_critic
    ):
        log.warning(
            "%s learns from a group with equal rewards too, which the filter drops. "
            "To keep those, set algorithm.filter_groups.enable=false.",
            estimator.name,
        )


def _check_adaptive_rollout(method: Method) -> None:
    rollout = method.config.rollout
    adaptive = rollout.adaptive
    default = default_config({}).rollout.adaptive
    if adaptive.max_n and adaptive.max_n < rollout.n:
        raise UsageError(f"rollout.adaptive.max_n must be at least rollout.n, which is {rollout.n}")
    if not adaptive.enable:
        if dataclasses.replace(adaptive, enable=default.enable) != default:
            raise UsageError("the other keys of rollout.adaptive need rollout.adaptive.enable=true")
    elif adaptive != default and not any(map(method.adapts_rollout, method.config.weights)):
        raise UsageError("rollout.adaptive spares groups with equal rewards, so it needs the default group filter")


def _check_late_credit(method: Method) -> None:
    """Check the estimators that do more than compare a group's rewards, and the KL in the reward."""
    config = method.config
    estimator = method.estimator
    if estimator.credits_tokens:
        _check_token_credit(config)
    if estimator.credits_turns:
        _check_turn_credit(config)
    named = f"algorithm.adv_estimator={estimator.name}"
    if config.teachers and (estimator.is_whitened or config.algorithm.kl_reward_coef):
        raise UsageError(
            f"distill.teacher takes neither algorithm.kl_reward_coef nor whitening, which {named} may have"
        )
    if estimator.needs_greedy_episode and any(reward.has_graders for reward in config.rewards):
        raise UsageError(f"{named} scores its greedy episode apart from the group, which graders compare as a whole")
    if set(estimator.inputs).isdisjoint({"rewards", "turn_rewards", "token_rewards", "reward"}):
        _refuse_changes_of_rewards(config, named)
    if config.algorithm.kl_penalty != "kl" and not config.algorithm.kl_reward_coef:
        log.warning("algorithm.kl_penalty has no effect while algorithm.kl_reward_coef is 0.")
    if config.algorithm.teacher_clip and not config.teachers:
        raise UsageError("algorithm.teacher_clip needs distill.teacher")


def _refuse_changes_of_rewards(config: Config, estimator: str) -> None:
    algorithm = config.algorithm
    changes = {
        "algorithm.kl_reward_coef": algorithm.kl_reward_coef,
        "algorithm.length_penalty": algorithm.length_penalty.enable,
        "algorithm.overlong_penalty": algorithm.overlong_penalty.buffer_tokens,
        "reward.grs.rubrics": any(reward.grs.rubrics for reward in config.rewards),
    }
    for key, is_on in changes.items():
        if is_on:
            raise UsageError(f"{key} changes the rewards, and {estimator} reads only the figures behind them")


def _check_scaling(method: Method) -> None:
    """Refuse the factors that nothing would read, or that only another loss can take."""
    config = method.config
    if config.actor.loss_scale_factor and config.actor.loss_agg_mode != "seq-mean-token-sum-norm":
        raise UsageError("actor.loss_scale_factor needs actor.loss_agg_mode=seq-mean-token-sum-norm")
    if config.actor.clip_ratio_low >= 1 and config.actor.policy_loss.loss_mode not in ("cispo", "geo_mean"):
        raise UsageError(f"actor.clip_ratio_low must be at least 0 and below 1, not {config.actor.clip_ratio_low:g}")
    overlong = config.algorithm.overlong_penalty
    if overlong.factor != 1 and not overlong.buffer_tokens:
        raise UsageError("algorithm.overlong_penalty.factor needs algorithm.overlong_penalty.buffer_tokens above 0")
    for role, optim in {"actor": config.actor.optim, "critic": config.for_critic().actor.optim}.items():
        if optim.min_lr_ratio and optim.lr_scheduler_type == "constant":
            raise UsageError(f"{role}.optim.min_lr_ratio needs {role}.optim.lr_scheduler_type=cosine or linear")
        if optim.lr_warmup_steps and optim.lr_warmup_steps_ratio:
            raise UsageError(f"set {role}.optim.lr_warmup_steps or {role}.optim.lr_warmup_steps_ratio, not both")


def _has_own_weights(correction: SamplerCorrectionConfig) -> bool:
    return bool(correction.level != "token" or correction.cap or correction.bounds or correction.normalise)


def _check_sampler_correction(method: Method) -> None:
    correction = method.config.algorithm.sampler_correction
    rejection_rules(correction)
    if correction.cap and correction.bounds:
        raise UsageError("set algorithm.sampler_correction.cap or its bounds, not both")
    if correction.bypass and _has_own_weights(correction):
        raise UsageError("under algorithm.sampler_correction.bypass there are no weights, so only reject applies")


def _check_token_credit(config: Config) -> None:
    group_features = {
        "A penalty rule that is set to shape": "shape" in dataclasses.astuple(config.algorithm.penalties.rules),
        "reward.gar.enable": any(reward.gar.enable for reward in config.rewards),
        "distill.teacher": bool(config.teachers),
    }
    for feature, is_on in group_features.items():
        if is_on:
            raise UsageError(
                f"{feature} acts on a group's advantages, which "
                f"algorithm.adv_estimator={config.algorithm.adv_estimator} does not use"
            )


def _check_turn_credit(config: Config) -> None:
    strategies = set(dataclasses.astuple(config.algorithm.penalties.rules))
    episode_features = {
        "A penalty rule that is set to shape or early_stop": bool(strategies & {"shape", "early_stop"}),
        "reward.gar.enable": any(reward.gar.enable for reward in config.rewards),
    }
    for feature, is_on in episode_features.items():
        if is_on:
            raise UsageError(
                f"{feature} acts on an episode's advantage, and algorithm.adv_estimator="
                f"{config.algorithm.adv_estimator} gives each turn its own"
            )


def _check_lora(method: Method) -> None:
    model = method.config.model
    actor = method.config.actor
    defaults = default_config({}).model
    has_lora_keys = model.lora_alpha != defaults.lora_alpha or model.target_modules != defaults.target_modules
    if (has_lora_keys or model.exclude_modules) and not model.lora_rank:
        raise UsageError(
            "model.exclude_modules, model.lora_alpha and model.target_modules need model.lora_rank above 0"
        )
    if model.load_in_4bit and not model.lora_rank:
        raise UsageError("model.load_in_4bit needs model.lora_rank above 0, since 4-bit weights cannot be trained")
    if model.lora_rank and (actor.optim.name == "muown" or not actor.freeze_router):
        raise UsageError("model.lora_rank needs actor.optim.name=adamw, and trains no router (actor.freeze_router)")


def _check_teacher(source: SourceSpec, algorithm: AlgorithmConfig) -> None:
    distill = source.distill
    if distill.teacher_by_source and (distill.teacher or source.name):
        raise UsageError("distill.teacher_by_source takes the place of distill.teacher, in a run without data.sources")
    if not distill.teachers and (distill.prefixes or distill.outcome_coef):
        raise UsageError("distill.prefixes and distill.outcome_coef need distill.teacher")
    if distill.ignores_reward and source.reward.has_graders:
        raise UsageError("graders change the reward, which has no weight unless distill.outcome_coef is above 0")
    rules = set(dataclasses.astuple(algorithm.penalties.rules))
    if distill.ignores_reward and (algorithm.length_penalty.enable or rules & {"shape", "early_stop"}):
        log.warning("Penalties act on the reward's advantage, which has no weight while distill.outcome_coef is 0.")
    if distill.prefixes and source.needs_reward and not source.reward.fn:
        raise UsageError(
            "under distill.prefixes only reward.fn can score a turn, for validation or distill.outcome_coef"
        )
