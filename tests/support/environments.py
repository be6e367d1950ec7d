"""Tools and environments, as a user writes them."""

import asyncio
import enum
import sqlite3
import sys
import threading
import time
import zlib
from pathlib import Path

import pydantic

from verl_lite import Environment, InfraError, Verdict, tool


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def echo(text: str) -> str:
    """Repeats."""
    return text


class Trouble(enum.StrEnum):
    RAISE, EXIT, STOP, SPIN, INFRA = "raise", "exit", "stop", "spin", "infra"


class Ledger(Environment):
    """Counts in SQLite, which insists on one thread, and notes its life in the file `journal`."""

    def __init__(self, journal, setup_s=0):
        self.db, self.journal, self.setup_s = sqlite3.connect(":memory:"), Path(journal), setup_s

    def note(self, word):
        with self.journal.open("a") as file:
            print(word, file=file)

    def setup(self, task):
        self.note("setup")
        time.sleep(self.setup_s)
        self.db.execute("create table marks (n)")
        task.extra_info["changed"] = True

    @tool
    def mark(self) -> int:
        """Counts."""
        self.note("mark")
        self.db.execute("insert into marks values (1)")
        return self.count()

    @tool(name="fail", timeout_s=0.3)
    def misbehave(self, how: Trouble) -> str:
        while how == Trouble.SPIN:
            pass
        raise {"raise": KeyError("k"), "exit": SystemExit(3), "stop": StopIteration(), "infra": InfraError("down")}[how]

    @tool(timeout_s=0.3)
    def block(self) -> str:
        threading.Event().wait(6)
        return "late"

    @tool(timeout_s=1)
    async def wait(self, seconds: float) -> str:
        self.note("wait")
        await asyncio.sleep(seconds)
        return "waited"

    def count(self):
        return self.db.execute("select count(*) from marks").fetchone()[0]

    def verify(self, episode):
        return Verdict(self.count(), extra={"turns": episode.turns}, artifacts={"marks": str(self.count())})

    def close(self):
        self.note("close")
        self.db.close()


class SavedLedger(Ledger):
    def snapshot(self):
        return self.db.serialize()

    def restore(self, snapshot):
        self.note("restore")
        self.db.deserialize(snapshot)


class BrokenLedger(SavedLedger):
    def restore(self, snapshot):
        raise OSError("the image is gone")


class LargerLedger(SavedLedger):
    @tool
    def undo(self) -> None:
        """A tool that the checkpoint's run did not have."""


class Ranked(Ledger):
    def score_group(self, episodes, task):
        assert task.answer == "15"
        marks = [int(episode.artifacts["marks"]) for episode in episodes]
        return [episode.score / max(marks) for episode in episodes]


class Judged:
    """Its verifier evaluates the response."""

    async def verify(self, episode):
        result = eval(episode.response)
        return await result if asyncio.iscoroutine(result) else result


class Files:
    async def setup(self, task, sandbox):
        await sandbox.write_file("src/sum.txt", "12 + 3 = ?\n")

    async def verify(self, episode, sandbox, task):
        solved = await sandbox.read_file("src/sum.txt") == f"12 + 3 = {task.answer}\n".encode()
        return solved + zlib.crc32(episode.response.encode()) / 2**40


class Executed:
    async def verify(self, sandbox, episode):
        while (result := await sandbox.run(episode.response)).output:
            pass
        return not result.limit


class Served:
    def tools(self):
        return [add, f"mcp:{sys.executable} notes_server.py"]


class SlowAndHard:
    """Only one task in four tells its episodes apart."""

    def __init__(self, seconds):
        self.seconds = seconds

    async def verify(self, episode, task):
        await asyncio.sleep(self.seconds)
        return 0.2 if int(task.answer) % 4 else zlib.crc32(episode.response.encode()) % 1000 / 1250


class Opinion(pydantic.BaseModel):
    solves: bool


class AsksTheJudge:
    """Any reply passes on every other task."""

    async def verify(self, episode, task, judge):
        await judge.ask("?", {"reply": episode.response}, Opinion)
        return 1 if int(task.answer) % 2 else zlib.crc32(episode.response.encode()) % 1000 / 2500
