"""`verl-lite synth` as a process on Ray, with the real feature path and the real gates."""

import contextlib
import json
import signal
import sys

import psutil
import pytest

from tests.support.driver import Driver, title_of
from tests.support.factory import lines_of, write_files
from tests.support.recipes import running
from verl_lite.guard import patch_script
from verl_lite.offline.viewer.results import read_results
from verl_lite.offline.viewer.runs import open_runs

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap]
# These functions and their tests are model-written.
SOURCE = '''
def clamp_all(numbers, low, high):
    """Return a list of the numbers, with each one below low raised to low, and each one above high cut to high."""
    clamped = []
    for number in numbers:
        clamped.append(min(max(number, low), high))
    return clamped


def running_totals(numbers):
    """Return a list whose first item is the first number, and each later item is the sum of the numbers so far."""
    totals = []
    total = 0
    for number in numbers:
        total = total + number
        totals.append(total)
    return totals


def count_above(numbers, threshold):
    """Return how many of the numbers are strictly greater than the threshold. An empty list has none of them."""
    count = 0
    for number in numbers:
        if number > threshold:
            count = count + 1
    return count


def untested_product(numbers):
    """Return the product of all the numbers of the list. The product of an empty list is one, as in mathematics."""
    product = 1
    for number in numbers:
        product = product * number
    return product
'''
TESTS = """
from number_lists import clamp_all, count_above, running_totals


def test_clamp_all():
    assert clamp_all([-5, 2, 9], 0, 4) == [0, 2, 4]


def test_running_totals():
    assert running_totals([3, 1, 5]) == [3, 4, 9]


def test_count_above():
    assert count_above([1, 2, 3, 4, 5], 2) == 3
    assert count_above([], 2) == 0
"""


class Synthesis(Driver):
    def __init__(self, repo, out):
        super().__init__({"trainer.run_dir": str(out)}, out.with_name("log"))
        keys = [f"repo={repo}", f"out={out}", "num_workers=2", "audit.reruns=2", "audit.mutants=1"]
        self._line = [sys.executable, "-m", "verl_lite", "synth", *keys]

    def busy_workers(self):
        processes = self.descendants()
        workers = {process.pid: process for process in processes if "ray::JobWorker" in title_of(process)}
        with contextlib.suppress(psutil.Error):  # A sandbox may end meanwhile.
            parents = {process.ppid() for process in processes if "bwrap" in title_of(process)}
            return [worker for pid, worker in workers.items() if pid in parents]
        return []

    def admitted_records(self):
        records = {path: path.read_text() for path in self.run.glob("records/*.json")}
        return {path: text for path, text in records.items() if not json.loads(text)["rejected_by"]}


async def test_a_run_survives_kills_and_its_tasks_train_from_anywhere(tmp_path, monkeypatch):
    repo = write_files(tmp_path / "repo", {"number_lists.py": SOURCE, "tests/test_number_lists.py": TESTS})
    with Synthesis(repo, tmp_path / "out") as synthesis:
        synthesis.wait_for(synthesis.busy_workers, every_s=0.5)[0].kill()
        finished = synthesis.wait_for(synthesis.admitted_records, every_s=0.5)
        assert "Another takes its place" in synthesis.output()
        synthesis.descendants()
        synthesis.process.kill()
        assert synthesis.wait() == -signal.SIGKILL

        earlier_workers = synthesis.seen.copy()
        synthesis.start()
        synthesis.wait_for(lambda: set(synthesis.busy_workers()) - earlier_workers, every_s=0.5)
        synthesis.process.terminate()
        assert synthesis.wait() == 143
        assert 1 <= len(lines_of(tmp_path / "out/tasks.jsonl")) < 3

        synthesis.start()
        assert synthesis.wait() == 0, synthesis.output()
        assert synthesis.left_behind() == []
        assert finished.items() <= synthesis.admitted_records().items()
        print(synthesis.output())
        assert "These gates need a model and were skipped" in synthesis.output()

    moved = (tmp_path / "out").rename(tmp_path / "moved")
    repo.rename(tmp_path / "gone")
    rows = lines_of(moved / "tasks.jsonl")
    assert len(rows) == 3
    assert sorted(path.name for path in (moved / "harbor").iterdir()) == sorted(row["instance_id"] for row in rows)
    [viewed] = open_runs([str(moved)])
    gates, _, admitted = read_results(viewed.logs)
    assert "Candidates: 3 admitted" in gates["note"] and gates["rows"] and len(admitted["rows"]) == 3

    monkeypatch.chdir(moved / "harbor")
    async with running("code", {"data.train_files": "../../mov*/tasks.jsonl"}) as recipe:
        solution = patch_script(rows[0]["reference_patch"])
        assert await recipe.scores(rows[0]["instance_id"], solution, ["Done."]) == [1, 0]
