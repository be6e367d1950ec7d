"""Finds out before any weights load whether a source has images, and whether every model that gets them can see."""

from collections.abc import Callable
from typing import Any

from verl_lite.agent.harness import Harness
from verl_lite.agent.spec import AgentSpec
from verl_lite.agent.tools.entries import functions_among
from verl_lite.agent.tools.marking import marking_of
from verl_lite.agent.tools.results import declares_images
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.core.images import images_of
from verl_lite.data.dataset import Dataset
from verl_lite.models.loading import load_image_processor

_SHOWING = ("first_message", "step")  # the hooks whose results the model sees


def check_images(
    config: Config,
    agent_spec: AgentSpec,
    harnesses: list[Harness],
    dataset: Dataset,
    chat: ChatTemplate | None,
    *,
    training: bool,
) -> bool:
    """Return whether the engines may get images: from a prompt, a tool or a program. Refuse models that are blind.

    `chat` is None for an endpoint, which cannot be checked.
    """
    in_prompts = any(images_of(task.prompt) for task in (*dataset.train, *dataset.validation))
    if in_prompts and agent_spec.source.agent.command:
        raise UsageError("agent.command gets its task as text, and a prompt has an image")
    image_tools = _tools_that_return_images(agent_spec, harnesses)
    if not (in_prompts or image_tools):
        # Under rollout.name=vllm a program alone does not load the vision tower, so its images become notes.
        return config.rollout.name != "vllm" and check_program(config, agent_spec, chat, training=training)
    cause = "a prompt has an image" if in_prompts else f"the tool {image_tools[0].__name__} returns images"
    obstacle = chat.why_no_images() if chat else None
    if obstacle:
        raise UsageError(f"model.path: {cause}, and {obstacle}")
    if training:
        _check_teacher_and_critic(config, agent_spec.source.distill.teachers, cause)
    return True


def check_program(config: Config, agent_spec: AgentSpec, chat: ChatTemplate | None, *, training: bool) -> bool:
    """Return whether agent.command may show the policy images. If so, refuse a blind teacher or critic."""
    runs_program = bool(agent_spec.source.agent.command) and agent_spec.batch_source.uses_environment
    if not runs_program or chat is None or chat.why_no_images():
        return False
    if training:
        cause = "agent.command may send images, which the policy sees unless rollout.name=vllm and no task has any"
        _check_teacher_and_critic(config, agent_spec.source.distill.teachers, cause)
    return True


def _tools_that_return_images(agent_spec: AgentSpec, harnesses: list[Harness]) -> list[Callable[..., Any]]:
    if not agent_spec.batch_source.uses_environment:
        return []
    methods = [method for method in agent_spec.environment_methods if marking_of(method) or method.__name__ in _SHOWING]
    functions = functions_among(entry for harness in harnesses for entry in harness.tools)
    return [tool for tool in methods + functions if declares_images(tool)]


def _check_teacher_and_critic(config: Config, teachers: list[str], cause: str) -> None:
    """Refuse a critic, or this source's teacher, that cannot see images or cuts them into other patches.

    Both read the policy's tokens. The teacher of another source never gets this source's images.
    """
    models = [*(("distill.teacher", path) for path in teachers), ("critic.model.path", config.critic.model.path)]
    for key, path in models:
        if not path:
            continue
        obstacle = ChatTemplate(config.for_model(path).model, {}).why_no_images()
        if obstacle:
            raise UsageError(f"{key}: {cause}, and {obstacle}")
        if load_image_processor(path).to_json_string() != load_image_processor(config.model.path).to_json_string():
            raise UsageError(f"{key}: {cause}, and {path} has another preprocessor_config.json than model.path")
