"""What a worker does with one candidate: it builds the row, and runs the gates that need no policy."""

import contextlib
import functools
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from verl_lite.config.planned import with_values
from verl_lite.config.schema import Config
from verl_lite.core.errors import InfraError, RunError, UsageError
from verl_lite.offline.audit.gates import Gates, open_gates
from verl_lite.offline.synth.protocol import Candidate, Rejected, SynthesisPath, Workshop
from verl_lite.offline.synth.records import BUILD, Record
from verl_lite.offline.synth.settings import load_path, output_path
from verl_lite.reward.grading.judge import Judge, open_judge
from verl_lite.sandbox.client import SandboxClient
from verl_lite.sandbox.host_view import private_paths
from verl_lite.sandbox.protocol import Sandbox

Job = tuple[Candidate, Record]


class CandidateWorker:
    """Takes candidates as far as they get without the policy."""

    def __init__(self, config: Config, path: SynthesisPath, gates: Gates, writer: Judge | None) -> None:
        self._config = config
        self._path = path
        self._gates = gates
        self._writer = writer

    async def work_on(self, job: Job) -> Record:
        """Return the candidate's new record. A row that an earlier run has built is not built again."""
        candidate, record = job
        if record.row is None:
            record = await self._build(candidate, record)
        if record.row is None:
            return record
        try:
            return record.after_gates(await self._gates.check(record.row), "checked")
        except Exception as error:
            return record.failed(self._cause_of(error))

    async def _build(self, candidate: Candidate, record: Record) -> Record:
        usage = Counter[str]()
        started_at = time.monotonic()
        try:
            record = record.built(await self._path.build(candidate, workshop_for(self._config, self._writer, usage)))
        except Rejected as rejection:
            record = record.unbuildable(rejection.stage, str(rejection))
        except Exception as error:
            record = record.failed(self._cause_of(error))
        return record.charged(usage, {BUILD: time.monotonic() - started_at})

    def _cause_of(self, error: Exception) -> str:
        """Describe a failure that concerns one candidate, and raise one that concerns them all."""
        if isinstance(error, InfraError):
            return str(error)
        if isinstance(error, UsageError | RunError) or self._config.trainer.debug:
            raise error
        return "".join(traceback.format_exception(error)).strip()  # One odd candidate must not end a long run.


@contextlib.asynccontextmanager
async def open_worker(config: Config, worker_count: int) -> AsyncIterator[Callable[[Job], Awaitable[Record]]]:
    """Yield the function that works on one candidate. The workers divide the judge's concurrency among them."""
    # The share goes into the config, since the gates and the environment open judges of their own.
    # A worker builds first and checks afterwards, so its writer and its gates never use the share at the same time.
    share = max(1, config.reward.judge.max_concurrent // worker_count)
    config = with_values(config, {"reward.judge.max_concurrent": share})
    async with open_writer(config) as writer, open_gates(config, output_path(config)) as gates:
        yield CandidateWorker(config, load_path(config.synth.path), gates, writer).work_on


@contextlib.asynccontextmanager
async def open_writer(config: Config) -> AsyncIterator[Judge | None]:
    """Yield the model at reward.judge, or None if there is none."""
    if not config.reward.judge.base_url:
        yield None
        return
    writer = open_judge(config.reward.judge)
    try:
        yield writer
    finally:
        await writer.close()


def workshop_for(config: Config, writer: Judge | None, usage: Counter[str]) -> Workshop:
    """Return a workshop that counts the writer's calls and tokens in `usage`."""
    new_sandbox = functools.partial(_new_sandbox, config)
    return Workshop(config, output_path(config), new_sandbox, writer.counting_in(usage) if writer else None)


@contextlib.asynccontextmanager
async def _new_sandbox(config: Config) -> AsyncIterator[Sandbox]:
    agent = config.agent
    sandbox = SandboxClient(
        agent.sandbox, config.sandbox, agent.tool_timeout_s, private_paths(config), agent.setup_timeout_s
    )
    try:
        yield sandbox
    finally:
        await sandbox.close()
