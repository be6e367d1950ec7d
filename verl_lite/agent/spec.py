"""Loads and checks what the `agent` keys name: the environment's class and the harnesses."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

from verl_lite.agent.batch_sources import batch_source_of
from verl_lite.agent.env_loading import load_environment
from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.harness import Harness, load_harness
from verl_lite.agent.hooks import gives_turn_rewards, method_of, takes, takes_user
from verl_lite.agent.simulated_user import SimulatedUser, StandInModel, UserEndpoint
from verl_lite.agent.tools.entries import functions_among
from verl_lite.config.schema import AgentConfig, Config, SourceSpec
from verl_lite.config.sources import naming_source, without_deadlines
from verl_lite.core.errors import InfraError, UsageError
from verl_lite.core.partial import Observation
from verl_lite.core.plugins import describe_error
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Message, ToolSchema
from verl_lite.data.adapting import with_row_fields
from verl_lite.data.dataset import TaskReader
from verl_lite.reward.function import BUILT_INS
from verl_lite.reward.grading.judge import Judge, open_judge, require_judge
from verl_lite.sandbox.client import SandboxClient
from verl_lite.sandbox.host_view import private_paths

_TRIED_TASKS = 3


@dataclass(frozen=True)
class Survey:
    """What an episode of a source's first task starts with, under one harness."""

    harness: Harness
    tools: list[ToolSchema]
    first_messages: list[Message]  # from the environment


class AgentSpec:
    """One source's agent, loaded and checked: its batch source, its environment's class and its harnesses."""

    def __init__(self, source: SourceSpec, *, debug: bool = False, hidden_paths: tuple[str, ...] = ()) -> None:
        """`hidden_paths` are the paths of the run that a sandbox must not see."""
        self.source = without_deadlines(source) if debug else source
        self._debug = debug
        self._hidden_paths = hidden_paths
        self.batch_source = batch_source_of(source)

        self.environment = load_environment(source.agent)
        self.environment_methods = [method for _, method in inspect.getmembers(self.environment, inspect.isfunction)]
        uses_environment = self.batch_source.uses_environment
        self.verifies = uses_environment and bool(method_of(self.environment, "verify"))
        self.scores_groups = uses_environment and bool(method_of(self.environment, "score_group"))
        self.talks = uses_environment and bool(method_of(self.environment, "step"))
        self.has_first_message = uses_environment and bool(method_of(self.environment, "first_message"))
        self.takes_user = uses_environment and takes_user(self.environment)
        self.gives_turn_rewards = uses_environment and gives_turn_rewards(self.environment)
        _check_talking(self)
        takes_judge = any(takes(method, "judge") for method in self.environment_methods)
        self.asks_judge = bool(source.reward.judge.base_url) and takes_judge
        if self.asks_judge:
            require_judge(source.reward.judge, "agent.env")
        if self.verifies and source.reward.fn:
            raise UsageError("agent.env has a verify method and reward.fn is set, and only one can give the score")
        if source.needs_reward and not (self.verifies or self.gives_turn_rewards or source.reward.fn):
            raise UsageError("reward.fn is required, since agent.env has no verify method: add reward.fn=…")

        agent = self.source.agent
        self.training_harnesses = [_configured_harness(spec, agent) for spec in agent.harness or ["default"]]
        validation_harnesses = [_configured_harness(spec, agent) for spec in agent.val_harness]
        self.validation_harnesses = validation_harnesses or self.training_harnesses
        _require_distinct_names(self.training_harnesses + self.validation_harnesses)
        trained_names = {harness.name for harness in self.training_harnesses}
        self.held_out_harness_names = {harness.name for harness in validation_harnesses} - trained_names

    def session(self, task: Task, judge: Judge | None, user: SimulatedUser | None = None) -> EnvSession:
        """Return a new session for one episode of the task. It has yet to be opened."""
        return EnvSession(
            self.source, self.environment, task, judge, user, debug=self._debug, hidden_paths=self._hidden_paths
        )

    def reader(self, source_name: str | None) -> TaskReader:
        """Return the reader that turns this source's rows into tasks."""
        data = self.source.data
        transcripts = self.batch_source.transcript_reader()
        if transcripts:
            return TaskReader(data, needs_answer=False, source=source_name, transcripts=transcripts)
        adapt = None
        if method_of(self.environment, "read_task"):
            adapt = with_row_fields(self._bound_method("read_task"), getattr(self.environment, "row_fields", ()))
        return TaskReader(
            data,
            needs_answer=any(function in BUILT_INS for function in self.source.reward.functions.values()),
            source=source_name,
            adapt=adapt,
            has_environment=bool(self.environment),
            has_first_message=self.has_first_message,
            environment_method=self._bound_method,
        )

    async def check_sandbox(self) -> None:
        """Start one sandbox as a trial, if the run's code asks for any."""
        agent = self.source.agent
        config = self.source.sandbox
        # If the environment names a container image for each task, the config has none to try.
        has_image_per_task = agent.env and not config.image and agent.sandbox not in ("bubblewrap", "none")
        if not self._wants_sandbox() or has_image_per_task:
            return
        sandbox = SandboxClient(agent.sandbox, config, agent.setup_timeout_s)
        try:
            await sandbox.check()
        except InfraError as error:
            raise UsageError(
                f"agent.sandbox={agent.sandbox} cannot isolate the model's commands here: {error}. "
                "Choose another backend, or set agent.sandbox=none to run them on this machine with your rights"
            ) from error
        finally:
            await sandbox.close()

    async def check_user(self) -> None:
        """Ask the simulated user's server one question, if there is one."""
        config = self.source.agent.user
        if self.takes_user and config.base_url:
            async with contextlib.aclosing(UserEndpoint(config)) as endpoint:
                await endpoint.check()

    async def survey(self, harness: Harness, tasks: Iterable[Task]) -> Survey:
        """Set one episode up and return what it starts with. This finds mistakes before any weights load.

        It tries a few `tasks`, since one that cannot start may only be a bad task.
        """
        errors = []
        for task in itertools.islice(tasks, _TRIED_TASKS):
            try:
                return await self._survey(harness, task)
            except InfraError as error:
                errors.append(error)
        raise UsageError(f"an episode of the first task cannot start: {errors[0]}") from errors[0]

    async def _survey(self, harness: Harness, task: Task) -> Survey:
        judge = open_judge(self.source.reward.judge) if self.asks_judge else None
        user = SimulatedUser(StandInModel, self.source.agent.user.max_tokens) if self.takes_user else None
        session = self.session(task, judge, user)
        first = Observation("")
        try:
            await session.open(harness.tools)
            if self.has_first_message:
                first = await session.first_message()
        finally:
            await session.close()
            if judge:
                await judge.close()
        if session.tools and self.source.agent.command:
            raise UsageError("agent.command brings its own tools, so those of agent.env would never be offered")
        tools = [tool.schema for tool in session.tools.values()]
        if first.conversation:  # It takes the place of the prompt, which then stands for it.
            messages = [] if task.prompt else list(first.conversation.messages)
            return Survey(harness, tools or list(first.conversation.tools), messages)
        return Survey(harness, tools, first.as_first_messages())

    def _bound_method(self, name: str) -> Callable[..., Any]:
        """Return a method of a new instance of the environment, which plays no episode."""
        if not (self.environment and callable(getattr(self.environment, name, None))):
            raise UsageError(f"env:{name} needs an agent.env that has the method {name}")
        try:
            instance = self.environment(**copy.deepcopy(self.source.agent.env_kwargs))
        except Exception as error:
            raise UsageError(f"agent.env cannot be constructed: {describe_error(error)}") from error
        return cast(Callable[..., Any], getattr(instance, name))

    def _wants_sandbox(self) -> bool:
        entries = [entry for harness in self.training_harnesses + self.validation_harnesses for entry in harness.tools]
        functions = self.environment_methods + functions_among(entries)
        return bool(self.source.agent.command) or any(takes(function, "sandbox") for function in functions)


class AgentSpecs:
    """The AgentSpec of each of a run's sources."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.by_source: dict[str | None, AgentSpec] = {}
        for name, source in config.source_specs.items():
            with naming_source(config, name):
                self.by_source[name] = AgentSpec(source, debug=config.trainer.debug, hidden_paths=private_paths(config))
        self.any_asks_judge = any(agent_spec.asks_judge for agent_spec in self.by_source.values())

    def of(self, task: Task) -> AgentSpec:
        """Return the spec of the source that the task belongs to."""
        return self.by_source[self.config.source_spec(task.source).name]

    async def check_sandboxes(self) -> None:
        for name, agent_spec in self.by_source.items():
            with naming_source(self.config, name):
                await agent_spec.check_sandbox()


def _check_talking(agent_spec: AgentSpec) -> None:
    """Refuse the keys that an environment's `step`, `first_message` or simulated user would leave unused."""
    agent = agent_spec.source.agent
    if agent.command and (agent_spec.talks or agent_spec.has_first_message):
        raise UsageError("agent.command has its own loop, so step and first_message of agent.env would never be called")
    if agent.user.base_url and agent_spec.batch_source.uses_environment and not agent_spec.takes_user:
        raise UsageError("agent.user needs an agent.env whose step takes `user`, such as agent.env=simulated_user")


def _configured_harness(spec: str, agent: AgentConfig) -> Harness:
    """Load a harness. The `agent` keys add to its tools and override its limits."""
    harness = load_harness(spec)
    max_observation_chars = agent.max_observation_chars or harness.context.max_observation_chars
    return replace(
        harness,
        name="command" if agent.command else harness.name,
        tools=harness.tools + agent.tools,
        max_turns=agent.max_turns or harness.max_turns,
        max_turn_tokens=agent.max_turn_tokens or harness.max_turn_tokens,
        context=replace(harness.context, max_observation_chars=max_observation_chars),
    )


def _require_distinct_names(harnesses: list[Harness]) -> None:
    by_name: dict[str, Harness] = {}
    for harness in harnesses:
        first_with_name = by_name.setdefault(harness.name, harness)
        if first_with_name != harness:
            raise UsageError(f"two harnesses are named {harness.name}; give one another `name` in its file")
