"""Turns resolved values into a Config that a command can start with.

Each command has a function here. It refuses what cannot work, and makes paths absolute, since workers have another
working directory.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from verl_lite.algo.method import Method
from verl_lite.config.parse import parse
from verl_lite.config.planned import value_of, with_values
from verl_lite.config.references import require_variable
from verl_lite.config.schema import SAMPLING_KEYS, Config, DataConfig, SourceSpec, TrainerConfig, ValidationConfig
from verl_lite.config.sources import map_sources, parse_config
from verl_lite.core.debugging import NO_DEADLINE_S
from verl_lite.core.errors import UsageError
from verl_lite.core.plugins import locate_choice
from verl_lite.core.problems import Problems
from verl_lite.preflight.method_checks import refuse_mismatches
from verl_lite.preflight.settings.agent_checks import locate_agent, refuse_held_out
from verl_lite.preflight.settings.environment_tasks import with_environment_tasks
from verl_lite.preflight.settings.lora_adapter import with_adapter_settings
from verl_lite.preflight.settings.reward_checks import absolute, locate_graders, locate_reward
from verl_lite.preflight.settings.transcripts import for_transcripts
from verl_lite.preflight.settings.values import BUILT_INS, ENGINES, TRACKERS, value_problems
from verl_lite.reward.grading.judge import require_judge

log = logging.getLogger(__name__)


def training_config(values: dict[str, Any], job: int | None = None) -> Config:
    """Return the checked config of a training run. `job` is the number of a multirun job."""
    problems = Problems(value_problems(values))
    with problems.collecting():  # If the values can be parsed, the other checks run too, and repeat no message.
        config = _checked_for_training(values, job)
    problems.raise_any()
    _announce_surprises(config)
    return config


def _checked_for_training(values: dict[str, Any], job: int | None) -> Config:
    config = with_environment_tasks(parse_config(values))
    if config.batch_source == "transcripts":
        config = for_transcripts(config)
    problems = Problems(_impossibilities(config))
    with problems.collecting():
        config = _locate_plugins(replace(config, model=with_adapter_settings(config.model)))
        refuse_mismatches(Method(config))
    if config.data.train_files or config.data.sources:  # Without tasks, the lack of a reward is no news.
        with problems.collecting():
            config = map_sources(_locate(config, job), _locate_for_training)
    problems.raise_any()
    critic = replace(config.critic, model=replace(config.critic.model, path=_model_path(config.critic.model.path)))
    trainer = replace(config.trainer, init_from=absolute(config.trainer.init_from))
    trainer = replace(trainer, resume_from_path=absolute(trainer.resume_from_path))
    mixer = replace(config.mixer, replay_dir=absolute(config.mixer.replay_dir))
    if trainer.debug:
        trainer = replace(trainer, stall_timeout_s=NO_DEADLINE_S)
        mixer = replace(mixer, starved_after_s=None)
    return replace(config, critic=critic, trainer=trainer, mixer=mixer)


def evaluation_config(values: dict[str, Any]) -> Config:
    """Return the config of an evaluation. It reads the validation tasks if there are any, and else the others."""
    config = _without_teachers(with_environment_tasks(parse_config(values)))
    data = config.data
    sampling = config.rollout.val_kwargs
    url = config.eval.base_url
    if not (data.val_files or data.train_files or data.sources):
        raise UsageError("data.val_files is required: add data.val_files=…")
    if url and not url.startswith(("http://", "https://")):
        raise UsageError(f"eval.base_url must be like http://localhost:8000/v1, not {url!r}")
    if url and data.long_prompts == "keep_end":
        raise UsageError("data.long_prompts=keep_end cuts tokens, and eval.base_url takes only whole messages")
    if config.model.lora_adapter_path:
        raise UsageError("model.lora_adapter_path is for training. Merge the adapter, and make that model.path")
    require_variable(config.eval.api_key_env, "OPENAI_API_KEY", "eval.api_key_env")
    if sampling.n > 1 and not sampling.temperature:
        log.warning("rollout.val_kwargs.temperature is 0, so a task's %d episodes will hardly differ.", sampling.n)
    if data.val_files or any(source.val_files for source in data.sources.values()):
        data = _only_validation_tasks(data)
    rollout = replace(config.rollout, candidate_replay=False, enable_rollout_routing_replay=False)
    return _locate(replace(config, data=data, rollout=rollout), None)


def audit_config(values: dict[str, Any]) -> Config:
    """Return the config of an audit, which plays every training task with the harnesses and sampling of training."""
    config = _without_teachers(with_environment_tasks(parse_config(values)))
    data = config.data
    rollout = config.rollout
    sources = {
        name: replace(source, val_files=[], val_fraction=0.0) for name, source in data.sources.items() if source.files
    }
    if not (data.train_files or sources):
        raise UsageError("data.train_files is required: add data.train_files=…")
    _refuse_impossible_gates(config)
    data = replace(data, val_files=[], val_fraction=0.0, admitted=[], blocked=[], sources=sources)
    sampling = ValidationConfig(*(getattr(rollout, key) for key in SAMPLING_KEYS))
    rollout = replace(rollout, val_kwargs=sampling, candidate_replay=False, enable_rollout_routing_replay=False)
    return _locate(replace(config, data=data, rollout=rollout), None)


def _refuse_impossible_gates(config: Config) -> None:
    audit = config.audit
    judge = config.reward.judge
    if audit.review_attempts or audit.hack_attempts:
        require_judge(judge, "audit.review_attempts" if audit.review_attempts else "audit.hack_attempts")
    elif judge.base_url:
        require_judge(judge, "an audit with a judge")
    if audit.sft_file and not audit.hack_attempts:
        raise UsageError("audit.sft_file takes the hacks that the hack loop finds, so it needs audit.hack_attempts")
    if audit.mixed_attempts == 1:
        raise UsageError("audit.mixed_attempts=1 would reject every task, since one attempt cannot both pass and fail")
    if audit.mixed_attempts and (config.rollout.top_k == 1 or not config.rollout.temperature):
        raise UsageError("audit.mixed_attempts needs attempts that differ, and the rollout keys ask for greedy ones")


def scoring_config(config: Config) -> Config:
    """Return the config for scoring given responses. They call no tool, and need an environment only to verify."""

    def without_tools(source: SourceSpec) -> SourceSpec:
        agent = replace(source.agent, tools=[], harness=[], val_harness=[], command=None)
        if source.reward.fn:
            agent = replace(agent, env=None, env_kwargs={})
        return _locate_source(replace(source, agent=agent))

    return map_sources(_without_teachers(config), without_tools)


def _only_validation_tasks(data: DataConfig) -> DataConfig:
    """Drop the training files, except those from which a source holds out its validation tasks."""
    sources = {}
    for name, source in data.sources.items():
        if source.val_fraction and not source.val_files:
            sources[name] = source
        elif source.val_files or data.val_files:  # The rows of the top-level files may name any source.
            sources[name] = replace(source, files=[], val_fraction=0.0)
    return replace(data, train_files=[], val_fraction=0.0, sources=sources)


def _without_teachers(config: Config) -> Config:
    """Remove the teachers, for the commands that do not train. Every source then needs a reward."""
    return map_sources(
        config, lambda source: replace(source, distill=replace(source.distill, teacher=None, teacher_by_source={}))
    )


def _locate(config: Config, job: int | None) -> Config:
    """Do what every command needs: check the engine and the trackers, name the run, and make paths absolute."""
    engine = locate_choice(config.rollout.name, "rollout.name", ENGINES)
    trackers = [locate_choice(name, "trainer.logger", TRACKERS) for name in config.trainer.logger]
    speculative = config.rollout.speculative
    if (speculative.method == "draft_model") != bool(speculative.draft_path):
        raise UsageError("rollout.speculative.method=draft_model and rollout.speculative.draft_path need each other")
    speculative = replace(speculative, draft_path=_model_path(speculative.draft_path))
    config = with_values(
        config, {"rollout.name": engine, "rollout.speculative": speculative, "trainer.logger": trackers}
    )
    model = config.model
    folder = os.path.expanduser(model.path)
    if os.path.isdir(folder) and not config.eval.base_url:
        model = replace(model, path=os.path.abspath(folder))
    return map_sources(replace(config, model=model, trainer=_name_run(config.trainer, job)), _locate_source)


def _locate_plugins(config: Config) -> Config:
    """Check the keys that name a built-in or a plug-in for the whole run, and make their paths absolute."""
    located = {key: locate_choice(value_of(config, key), key, names) for key, names in BUILT_INS.items()}
    return with_values(config, located)


def _locate_source(source: SourceSpec) -> SourceSpec:
    if source.reward.fn or source.reward.model.path or (source.needs_reward and not source.agent.env):
        source = replace(source, reward=locate_reward(source.reward))
    return locate_agent(source)


def _locate_for_training(source: SourceSpec) -> SourceSpec:
    if source.data.val_files and source.data.val_fraction and source.data.train_files:
        raise UsageError("set data.val_files or data.val_fraction, not both")
    refuse_held_out(source)
    named = parse(dict[str, str], source.distill.teacher_by_source, "distill.teacher_by_source")
    by_source = {name: _model_path(path) for name, path in named.items()}
    distill = replace(source.distill, teacher=_model_path(source.distill.teacher), teacher_by_source=by_source)
    return replace(source, reward=locate_graders(source.reward), distill=distill)


def _model_path(path: str | None) -> str | None:
    """Make a local folder absolute, and leave a hub name as it is."""
    return absolute(path) if path and os.path.isdir(os.path.expanduser(path)) else path


def for_dense_model(config: Config) -> Config:
    """Turn off what needs experts, so that one preset serves every model."""
    rollout = config.rollout
    actor = config.actor
    if rollout.enable_rollout_routing_replay or actor.expert_format or actor.restore_router:
        log.info("The model has no experts, so routing replay, actor.expert_format and actor.restore_router are off.")
    rollout = replace(rollout, enable_rollout_routing_replay=False)
    return replace(config, rollout=rollout, actor=replace(actor, expert_format=None, restore_router=False))


def _impossibilities(config: Config) -> Iterator[str]:
    """Yield a message for each combination of keys that cannot work."""
    data = config.data
    rollout = config.rollout
    mini_batch = config.actor.ppo_mini_batch_size
    if not (data.train_files or data.sources):
        yield "data.train_files is required: add data.train_files=…"
    if data.sources and not any(source.weight for source in data.sources.values()):
        yield "data.sources: every weight is 0, so there is nothing to train on"
    for name, source in data.sources.items():
        if source.weight and not source.files:
            yield f"data.sources.{name}.files is required, unless its weight is 0"
    if config.mixer.replay_dir and not config.mixer.replay:
        yield "mixer.replay_dir is set, and mixer.replay is off"
    if rollout.top_k == 1:
        yield "rollout.top_k=1 is greedy, so a group's episodes would all be the same"
    if rollout.candidate_cap == 1:
        yield "rollout.candidate_cap=1 is greedy, so a group's episodes would all be the same"
    if mini_batch and data.train_batch_size % mini_batch:
        yield f"actor.ppo_mini_batch_size={mini_batch} must divide data.train_batch_size={data.train_batch_size}"
    if config.algorithm.length_penalty.saturation <= config.algorithm.length_penalty.tolerance:
        yield "algorithm.length_penalty.saturation must be above its tolerance"
    if config.eval.base_url or config.eval.sft_file:
        yield "eval.base_url and eval.sft_file are for verl-lite eval; training has its own engines"
    if config.trainer.debug and config.trainer.nnodes > 1:
        yield "trainer.debug runs your code in this process, and so needs trainer.nnodes=1"
    if data.long_prompts == "keep_end" and (config.has_agents or config.batch_source != "rollouts"):
        yield "data.long_prompts=keep_end is for single replies. An agent or a transcript needs its whole prompt"


def _announce_surprises(config: Config) -> None:
    rollout = config.rollout
    if rollout.records_candidates and rollout.top_k <= 0:
        log.info("Candidate replay caps top_p sampling at top_k=%d (rollout.candidate_cap).", rollout.candidate_cap)
    if rollout.truncates and not rollout.candidate_replay:
        log.warning("top_p or top_k truncates sampling and rollout.candidate_replay is off: every ratio is biased.")


def _name_run(trainer: TrainerConfig, job: int | None) -> TrainerConfig:
    name = trainer.experiment_name or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    folder = (trainer.run_dir or f"runs/{trainer.project_name}/{name}").rstrip("/")
    if job is not None:  # In one folder, the second job would resume the first.
        folder = f"{folder}/job_{job}"
    return replace(trainer, experiment_name=name, run_dir=absolute(folder))
