"""Checks that a run's models and rubrics fit its other settings and its tasks."""

import logging

import torch

from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task, task_key
from verl_lite.learner.context_parallel import require_splittable
from verl_lite.learner.expert_parallel import require_splittable_experts
from verl_lite.models.companions import require_companion
from verl_lite.models.experts import count_experts
from verl_lite.models.loading import build_skeleton, read_architecture
from verl_lite.reward.grading.rubrics import read_rubrics

log = logging.getLogger(__name__)


def check_models(config: Config, max_model_len: int) -> None:
    """Refuse a model that cannot be split as the config says, and a teacher or critic that cannot read its tokens."""
    architecture = read_architecture(config.model)
    expert_ranks = config.actor.expert_parallel_size
    if expert_ranks > 1 and not count_experts(architecture):
        raise UsageError(f"actor.expert_parallel_size={expert_ranks}: {config.model.path} has no experts")
    heads = getattr(architecture.get_text_config(), "num_attention_heads", 0)
    width = config.rollout.tensor_model_parallel_size
    if heads % width:
        raise UsageError(f"rollout.tensor_model_parallel_size={width} must divide the model's {heads} attention heads")

    companion_keys = dict.fromkeys(config.teachers, "distill.teacher")  # the config key that names each path
    if config.critic.model.path:
        companion_keys[config.critic.model.path] = "critic.model.path"
    for path, key in companion_keys.items():
        require_companion(config.model, path, key, max_model_len)

    draft_path = config.rollout.speculative.draft_path
    if draft_path:
        require_companion(config.model, draft_path, "rollout.speculative.draft_path", max_model_len)

    for path in (config.model.path, *companion_keys):
        model = config.for_model(path).model
        require_splittable(read_architecture(model), config.actor.context_parallel_size)
        if expert_ranks > 1:
            require_splittable_experts(build_skeleton(model, torch.float32), expert_ranks)


def check_rubrics(config: Config, tasks: list[Task]) -> None:
    """Say how many training tasks each file of rubrics covers, and refuse one that covers none."""
    urls = {name: source.reward.grs.rubrics for name, source in config.source_specs.items() if source.data.train_files}
    for url in sorted({url for url in urls.values() if url}):
        rubrics = read_rubrics(url)
        graded_tasks = [task for task in tasks if urls[config.source_spec(task.source).name] == url]
        covered = sum(task_key(task) in rubrics for task in graded_tasks)
        if not covered:
            raise UsageError(
                f"reward.grs.rubrics: {url} has none of the training tasks; run `verl-lite rubrics` on them"
            )
        log.info("%d of %d training tasks have rubrics in %s.", covered, len(graded_tasks), url)


def check_teachers(config: Config, tasks: list[Task]) -> None:
    """Refuse training tasks that distill.teacher_by_source leaves without a teacher."""
    by_source = config.distill.teacher_by_source
    untaught = sorted({task.source for task in tasks} - by_source.keys())
    if by_source and untaught:
        raise UsageError(f"distill.teacher_by_source has no teacher for {untaught[0]}, only for {', '.join(by_source)}")
