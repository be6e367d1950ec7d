"""The pipeline of `verl-lite synth`. Each stage takes up what the output folder lacks, so any run may be cut short."""

import asyncio
import contextlib
import logging
import shlex
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator

from verl_lite.cluster.job_pool import JobPool, job_pool
from verl_lite.config.schema import Config
from verl_lite.core.errors import InfraError, RunError
from verl_lite.offline.audit.gates import GateReport, check_with_policy
from verl_lite.offline.synth.checks import check_candidates, check_sandbox
from verl_lite.offline.synth.folder import Listing, OutputFolder
from verl_lite.offline.synth.harbor.export import remove_harbor_task, write_harbor_tasks
from verl_lite.offline.synth.progress import shown_progress
from verl_lite.offline.synth.protocol import Candidate
from verl_lite.offline.synth.records import Record
from verl_lite.offline.synth.settings import TASKS_FILE, load_path, output_path, plays_policy
from verl_lite.offline.synth.worker import Job, open_worker, open_writer, workshop_for
from verl_lite.offline.synth.yields import Yields, as_time
from verl_lite.reward.grading.graders import check_judge

log = logging.getLogger(__name__)
_MAX_FAILURES_IN_A_ROW = 10  # So many have a common cause, such as a judge that is down.
_SIGTERM_EXIT_CODE = 143


class _Results:
    """Stores the records of one stage as they arrive, and stops the run if too many in a row are failures."""

    def __init__(self, folder: OutputFolder) -> None:
        self.count = 0
        self._folder = folder
        self._failures_in_a_row = 0

    def add(self, record: Record) -> None:
        has_failed_before = bool(self._folder.records[record.id].error)
        self._folder.store(record)
        self.count += 1
        if not record.error:
            self._failures_in_a_row = 0
            return
        log.warning("%s could not be checked: %s", record.id, record.error.splitlines()[-1])
        if not has_failed_before:  # Otherwise a few odd candidates would stop every later run.
            self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise RunError(f"{self._failures_in_a_row} candidates in a row have failed. The last: {record.error}")


def synthesize(config: Config) -> Yields:
    """Make the tasks that the output folder still lacks, and return the yields of all that it has."""
    started_at = time.monotonic()
    folder = OutputFolder(config)
    with _exiting_on_sigterm(), folder.claimed():
        asyncio.run(check_sandbox(config))
        if not folder.listing:
            folder.store_listing(asyncio.run(_list_candidates(config)))
        try:
            _build_and_check(config, folder)
            _play_policy(config, folder)
        finally:
            folder.write_lists()
        if config.synth.harbor and load_path(config.synth.path).recipe == "code":
            asyncio.run(write_harbor_tasks(config, [record.row for record in folder.admitted() if record.row]))
    log.info("This run took %s.", as_time(time.monotonic() - started_at))
    return folder.yields()


def conclude(config: Config, yields: Yields) -> None:
    """Say how to train on the tasks. Raise RunError if there are none, or if a candidate could not be checked."""
    out = output_path(config)
    if yields.admitted:
        recipe = load_path(config.synth.path).recipe
        files = shlex.quote(f"data.train_files={out / TASKS_FILE}")
        log.info("Train with the same sandbox keys: verl-lite train recipe=%s model.path=MODEL %s", recipe, files)
    if yields.failed:
        raise RunError(
            f"{yields.failed} candidates could not be checked, and the same command tries them again. "
            f"The last was {yields.last_error}"
        )
    if not yields.admitted:
        raise RunError(f"no task is admitted. The reasons are in {out / 'rejected.jsonl'}")


async def _list_candidates(config: Config) -> Listing:
    log.info("Listing the candidates.")
    usage = Counter[str]()
    started_at = time.monotonic()
    async with open_writer(config) as writer:
        if writer:
            await check_judge(writer)
        try:
            candidates = await load_path(config.synth.path).candidates(workshop_for(config, writer, usage))
        except InfraError as error:
            raise RunError(f"the candidates cannot be listed: {error}") from None
    check_candidates(config, candidates)
    return Listing(_distinct_in_any_case(candidates), dict(usage), time.monotonic() - started_at)


def _distinct_in_any_case(candidates: list[Candidate]) -> list[Candidate]:
    """Rename one of two ids such as Compose and compose, which macOS and Docker would take for the same name."""
    by_lower_id: dict[str, Candidate] = {}
    for candidate in candidates:
        name = candidate.id
        while name.lower() in by_lower_id:
            name += "-2"
        by_lower_id[name.lower()] = Candidate(name, candidate.details)
    return list(by_lower_id.values())


def _build_and_check(config: Config, folder: OutputFolder) -> None:
    """Have the workers build rows and run the gates that need no policy, until synth.limit have passed."""
    assert folder.listing
    jobs = [(candidate, folder.records[candidate.id]) for candidate in folder.listing.candidates]
    open_jobs = [(candidate, record) for candidate, record in jobs if record.needs_worker]
    open_jobs.sort(key=lambda job: bool(job[1].error))  # One that has failed before may well fail again.
    passed = sum(record.has_passed_worker for _, record in jobs)
    wanted = min(len(open_jobs), (config.synth.limit or len(jobs)) - passed)
    if wanted <= 0:
        return
    with job_pool(config, open_worker, config.synth.num_workers, folder.files) as pool:
        log.info("%d of %d candidates are left, for %d worker(s).", len(open_jobs), len(jobs), pool.size)
        with _exiting_on_sigterm():  # Ray has just set a handler of its own.
            asyncio.run(_run_jobs(config, folder, pool, open_jobs, wanted))


async def _run_jobs(
    config: Config, folder: OutputFolder, pool: JobPool[Job, Record], jobs: list[Job], wanted: int
) -> None:
    """Work on the jobs in their order until `wanted` have passed, and store each result as it arrives.

    No more are under way than are still wanted. So nothing is paid for in vain, and timing does not choose the tasks.
    """
    waiting = deque(jobs)
    running: set[asyncio.Task[Record]] = set()
    results = _Results(folder)
    passed = 0
    stops_early = wanted < len(jobs)
    with shown_progress(
        "Passed" if stops_early else "Tried", wanted, folder.yields, debug=config.trainer.debug
    ) as show:
        try:
            while running or (waiting and passed < wanted):
                while waiting and len(running) < min(pool.size, wanted - passed):
                    running.add(asyncio.create_task(_result_of(pool, waiting.popleft())))
                finished, running = await asyncio.wait(running, timeout=1, return_when=asyncio.FIRST_COMPLETED)
                for task in finished:
                    record = task.result()
                    results.add(record)
                    passed += record.has_passed_worker
                show(passed if stops_early else results.count)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await pool.close()


async def _result_of(pool: JobPool[Job, Record], job: Job) -> Record:
    try:
        return await pool.run(job)
    except InfraError as error:
        _, record = job
        return record.failed(str(error))


def _play_policy(config: Config, folder: OutputFolder) -> None:
    """Run the gates that play the policy, in this process, on the rows that have passed the others."""
    rows = [record.row for record in folder.records.values() if record.needs_policy and record.row]
    if not (plays_policy(config) and rows):
        return
    for row in rows:  # An earlier run may have admitted it without these gates, which may change or reject it.
        remove_harbor_task(config, row["instance_id"])
    results = _Results(folder)
    with shown_progress("Played", len(rows), folder.yields, debug=config.trainer.debug) as show:

        def take(report: GateReport) -> None:
            results.add(folder.records[report.row["instance_id"]].after_gates(report, "played"))
            show(results.count)

        try:
            asyncio.run(check_with_policy(config, folder.path, rows, take))
        except InfraError as error:
            raise RunError(f"the policy cannot be played: {error}") from None


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Let SIGTERM raise SystemExit within a block, so that the lists are written and the workers are stopped."""
    if threading.current_thread() is not threading.main_thread():  # Python lets no other thread set a handler.
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_SIGTERM_EXIT_CODE))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
