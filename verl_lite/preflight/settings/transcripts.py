"""The settings of a run that trains on transcripts."""

from dataclasses import replace

from verl_lite.config.defaults import default_config
from verl_lite.config.schema import Config
from verl_lite.config.sources import map_sources
from verl_lite.core.errors import UsageError


def for_transcripts(config: Config) -> Config:
    """Turn off the keys for sampling and scoring, which a recipe may have set. The optimizer's keys all stay."""
    defaults = default_config({"reward.fn": None})
    actor = config.actor
    for key, value in {
        "actor.kl_loss_coef": actor.kl_loss_coef,
        "algorithm.kl_reward_coef": config.algorithm.kl_reward_coef,
        "distill.teacher": config.teachers,
    }.items():
        if value:
            raise UsageError(f"{key} is for episodes that the model samples, and SFT has none")
    loss = replace(actor.policy_loss, retune=defaults.actor.policy_loss.retune)
    algorithm = replace(defaults.algorithm, filter_groups=replace(defaults.algorithm.filter_groups, enable=False))
    config = replace(
        config,
        actor=replace(actor, policy_loss=loss),
        algorithm=algorithm,
        rollout=replace(defaults.rollout, name="torch", n=1, max_staleness=0),
        mixer=replace(config.mixer, replay=False, replay_dir=None, retire_after=None),
        trainer=replace(config.trainer, placement="colocated", critic_warmup=0),
    )
    return map_sources(config, lambda source: replace(source, reward=defaults.reward, distill=defaults.distill))
