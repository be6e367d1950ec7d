"""Loads the tasks of a run or an evaluation from all its sources, and works out how long a Context can get."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from verl_lite.agent.spec import AgentSpec, AgentSpecs
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.schema import Config, SourceSpec
from verl_lite.config.sources import naming_source
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.data.dataset import Dataset, Render
from verl_lite.data.joining import SourceTasks, join_sources
from verl_lite.preflight.image_checks import check_images, check_program
from verl_lite.preflight.source_tasks import load_source


@dataclass(frozen=True)
class Workload:
    """The tasks of a run, with the lengths that engines and trainers must be sized for."""

    dataset: Dataset
    limits: dict[str | None, int]  # for each source, the tokens of the longest Context in training
    val_limits: dict[str | None, int]  # the same in validation, whose prompts may be longer
    show: Callable[[Task], str]  # It returns the text of a task's prompt, as it was measured.

    @property
    def max_model_len(self) -> int:
        """The tokens of the longest Context that is trained on."""
        return max(self.limits.values())

    @property
    def engine_len(self) -> int:
        """The tokens of the longest Context that is played, in training or in validation."""
        return max(self.val_limits.values())


def load_workload(agent_specs: AgentSpecs, chat: ChatTemplate | None, *, training: bool) -> Workload:
    """Load, check and measure the tasks of every source. Without `chat`, as for an endpoint, nothing is measured."""
    config = agent_specs.config
    has_validation = any(source.data.val_files or source.data.val_fraction for source in config.source_specs.values())
    evaluates_train = not (training or has_validation)
    loaded_sources = []
    renders: dict[str | None, Render] = {}
    limits: dict[str | None, int] = {}
    val_limits: dict[str | None, int] = {}
    for name, agent_spec in agent_specs.by_source.items():
        if not (agent_spec.source.data.train_files or agent_spec.source.data.val_files):
            continue
        with naming_source(config, name):
            harnesses = agent_spec.validation_harnesses
            if training:
                harnesses = agent_spec.training_harnesses + harnesses
            reader = agent_spec.reader(name)
            dataset, renders[name] = load_source(
                agent_spec,
                reader,
                harnesses,
                chat,
                model_path=config.model.path,
                seed=config.trainer.seed,
                evaluates_train=evaluates_train,
            )
            limits[name], val_limits[name] = _limits(agent_spec, dataset, chat.max_positions) if chat else (0, 0)
            has_images = check_images(config, agent_spec, harnesses, dataset, chat, training=training)
        loaded_sources.append(SourceTasks(reader, replace(dataset, has_images=has_images)))

    if any(source.dataset.has_images for source in loaded_sources):
        # The engines then take the images of every source's program.
        for name, agent_spec in agent_specs.by_source.items():
            with naming_source(config, name):
                check_program(config, agent_spec, chat, training=training)

    if None in limits:
        # A row of the top-level validation files, which were loaded last, is played under the source that it names.
        named_sources = {task.source for task in loaded_sources[-1].dataset.validation}
        for name in sorted(named_sources & agent_specs.by_source.keys()):
            _require_top_level_keys(config, name)
            limits.setdefault(name, limits[None])
            val_limits[name] = max(val_limits.get(name, 0), val_limits[None])

    def show(task: Task) -> str:
        assert chat
        render = renders[config.source_spec(task.source).name]
        return chat.show(render(task))

    return Workload(join_sources(loaded_sources, config, training=training), limits, val_limits, show)


def _limits(agent_spec: AgentSpec, dataset: Dataset, positions: int | None) -> tuple[int, int]:
    """Return the tokens of a source's longest Context in training and in validation."""
    data = agent_spec.source.data
    agent = agent_spec.source.agent
    response_tokens = agent_spec.batch_source.response_tokens
    # Where nothing is trained, at least one task must have room for a whole response.
    prompt_tokens = dataset.longest_prompt or min(min(lengths) for lengths in dataset.prompt_lengths.values())
    if positions and prompt_tokens + response_tokens > positions:
        which = "longest" if dataset.longest_prompt else "shortest"
        raise UsageError(
            f"data.max_response_length={data.max_response_length} and the {which} prompt's {prompt_tokens} tokens "
            f"exceed the model's {positions} positions"
        )
    # An agent also writes prompts of its own, which may be longer than any task's.
    limit = prompt_tokens + response_tokens if agent.is_plain else data.max_prompt_length + data.max_response_length
    longest_validation = dataset.longest_validation
    if agent.command and longest_validation > data.max_prompt_length:
        longest_validation += data.max_prompt_length  # A program puts the task inside a prompt of its own.
    val_limit = max(limit, longest_validation + response_tokens)
    if positions:
        return min(limit, positions), min(val_limit, positions)
    return limit, val_limit


def _require_top_level_keys(config: Config, name: str) -> None:
    """Refuse a source that would play top-level validation rows under other keys than they were measured with."""

    def keys_for_playing(source: SourceSpec) -> object:
        return source.agent, source.sandbox, source.reward, source.data.max_response_length

    if keys_for_playing(config.source_spec(name)) != keys_for_playing(config.top_level_spec):
        raise UsageError(
            f"data.val_files has rows whose data_source is {name}, a source with keys of its own: "
            f"move them to data.sources.{name}.val_files"
        )
