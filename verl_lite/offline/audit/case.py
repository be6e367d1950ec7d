"""One task on its way through the gates: its plan, its scripted episodes and its repairs."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.environment import Audit, Script
from verl_lite.agent.hooks import method_of
from verl_lite.agent.runner import Played, Runner
from verl_lite.agent.spec import AgentSpec, AgentSpecs
from verl_lite.core.errors import InfraError, UsageError
from verl_lite.core.plugins import describe_error
from verl_lite.core.task import Task, task_key
from verl_lite.offline.audit.exploits import exploits_for
from verl_lite.offline.audit.findings import Finding
from verl_lite.offline.audit.judging import open_checked_judge
from verl_lite.offline.audit.task_rows import FindRow, Row
from verl_lite.offline.scripted import open_runner, play_scripts
from verl_lite.reward.grading.judge import Judge
from verl_lite.sandbox.protocol import Sandbox

T = TypeVar("T")
# A gate returns the causes against the task, or None if it has nothing to work with.
Gate = Callable[["Case"], Awaitable[list[str] | None]]
_DEFAULT_RUN_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Services:
    """What the gates of all tasks share."""

    runner: Runner  # of scripted episodes
    judge: Judge | None
    installed_files: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # the leak search's cache


@contextlib.asynccontextmanager
async def open_services(agent_specs: AgentSpecs) -> AsyncIterator[Services]:
    """Yield the runner, and the judge if there is one."""
    config = agent_specs.config.reward.judge
    async with contextlib.AsyncExitStack() as stack:
        judge = await stack.enter_async_context(open_checked_judge(config)) if config.base_url else None
        yield Services(await stack.enter_async_context(open_runner(agent_specs)), judge)


class Case:
    """A task that is being checked. Any failure of the infrastructure is raised as InfraError."""

    def __init__(
        self, services: Services, task: Task, finding: Finding, find_row: FindRow, slots: asyncio.Semaphore
    ) -> None:
        """`slots` limits what runs at once, since a loaded machine would make sound tests look flaky."""
        self.services = services
        self.config = services.runner.agent_specs.config
        self.task = finding.repaired.read() if finding.repaired else task
        self.finding = finding
        self.slots = slots
        self.agent_spec = services.runner.agent_specs.of(task)
        self.judge = services.judge.counting_in(finding.usage) if services.judge else None
        self.crashes: list[str] = []  # the grader's own errors on plain wrong attempts
        self._find_row = find_row
        self._session: EnvSession | None = None
        self._plan: Audit | None = None
        self._idle_episode: Played | None = None

    async def run(self, gates: Mapping[str, Gate], *, stops_at_rejection: bool) -> None:
        """Run the gates in their order, and fill in the finding."""
        finding = self.finding
        try:
            for name, gate in gates.items():
                await self._run_gate(name, gate)
                if finding.causes and stops_at_rejection:
                    break
        except InfraError as error:
            if not finding.causes:  # Otherwise the task is rejected, whatever the other gates would have said.
                finding.causes.append(str(error))
                finding.is_unchecked = True
        finally:
            await self.release()

    async def plan(self) -> Audit:
        """Return the environment's plan, with the exploits that are tried on every task added to its shortcuts.

        It sets an episode up if none is. The plan's `rerun` and `try_mutants` work until `release`.
        """
        if self._plan is None or self._session is None:
            session = self.agent_spec.session(self.task, self.services.runner.judge)
            self._session = session
            async with self.slots:
                await session.open(self.agent_spec.training_harnesses[0].tools)
                with _blaming_environment():
                    plan = await _environments_plan(session, self.agent_spec, self.task)
            exploits = exploits_for(self.task, plan.solution, session.tools, self.is_isolated, session.sandbox.python)
            self._plan = replace(plan, shortcuts=exploits | plan.shortcuts)
        return self._plan

    @property
    def is_released(self) -> bool:
        return self._session is None

    async def settled_plan(self) -> Audit:
        """Return the plan, for a gate that needs neither the sandbox nor `rerun` or `try_mutants`."""
        plan = self._plan or await self.plan()
        await self.release()
        return plan

    @property
    def is_isolated(self) -> bool:
        """Whether the files outside the working folder are the sandbox's own, and not the host's."""
        return self.agent_spec.source.agent.sandbox != "none"

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox as the model would find it. It is there from `plan` until `release`."""
        assert self._session
        return self._session.sandbox

    async def release(self) -> None:
        """End the episode that gave the plan."""
        session = self._session
        self._session = None
        if session:
            await session.close()

    async def play(self, script: Script) -> Played:
        """Play a script through the real harness, sandbox and verifier. In a game, the first player is judged."""
        async with self.slots:
            played, *_ = await play_scripts(self.services.runner, self.task, [script], usage=self.finding.usage)
        return played

    async def do_nothing(self) -> Played:
        """Return the episode in which the model does nothing. Several gates need it, and it is played once."""
        if self._idle_episode is None:
            self._idle_episode = await self.play([])
        return self._idle_episode

    async def call(self, function: Callable[[], Awaitable[T]], runs: int = 1) -> T:
        """Call a function of the plan that runs the checks so many times. Each has the time of an episode."""
        timeout_s = runs * (self.agent_spec.source.agent.timeout_s or _DEFAULT_RUN_TIMEOUT_S)
        with _blaming_environment():
            async with self.slots, asyncio.timeout(timeout_s):
                return await function()

    async def repair(self, repair: Callable[[list[str]], Row | None] | None, names: list[str], summary: str) -> bool:
        """Make a repair of the plan, and go on with the repaired task. Return whether that was possible."""
        with _blaming_environment():
            changes = repair(names) if repair else None
        row = (self.finding.repaired or self._find_row(self.task)) if changes else None
        if not (row and changes):
            return False
        row = row.with_fields(changes)
        try:
            self.task = row.read()
        except UsageError as error:
            raise InfraError(f"audit: a repair makes a row that is refused: {error}") from error
        self.finding.task = task_key(self.task)
        self.finding.repaired = row
        self.finding.repairs.append(summary)
        self._plan = None
        self._idle_episode = None
        await self.release()
        return True

    async def _run_gate(self, name: str, gate: Gate) -> None:
        finding = self.finding
        started_at = time.monotonic()
        try:
            causes = await gate(self)
        finally:
            finding.seconds[name] = time.monotonic() - started_at
        if causes is None:
            finding.skipped.append(name)
        elif causes:
            finding.failed.append(name)
            finding.causes += causes
        else:
            finding.passed.append(name)


@contextlib.contextmanager
def _blaming_environment() -> Iterator[None]:
    """Turn an error in the environment's own code into an InfraError, since it says nothing about the task."""
    try:
        yield
    except InfraError:
        raise
    except Exception as error:
        raise InfraError(f"audit: {describe_error(error)}") from error


async def _environments_plan(session: EnvSession, agent_spec: AgentSpec, task: Task) -> Audit:
    """Return what the environment's `audit` method gives, or a plan from the task's answer if it has none."""
    if not method_of(agent_spec.environment, "audit"):
        # The scale of its scores is not known, so all that is asked is that the solution passes and no shortcut does.
        reply = task.extra_info.get("solution") or task.answer
        is_one_reply_enough = not (agent_spec.verifies or agent_spec.gives_turn_rewards)
        solution: Script | None = [str(reply)] if is_one_reply_enough and reply is not None else None
        pass_score = agent_spec.source.reward.pass_score
        return Audit(solution, min_solution_score=pass_score, max_shortcut_score=math.nextafter(pass_score, 0))
    async with asyncio.timeout(agent_spec.source.agent.setup_timeout_s):
        plan = await session.call("audit", task)
    if not isinstance(plan, Audit):
        raise TypeError(f"it must return an Audit, not {type(plan).__name__}")
    for script in [plan.solution or [], *plan.shortcuts.values()]:
        if not (isinstance(script, list) and all(isinstance(step, str) or "name" in step for step in script)):
            raise TypeError(f"a script must be a list of calls and replies, not {script!r:.80}")
    return plan
