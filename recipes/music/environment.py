"""The environment of the music recipe: one reply with a tune in ABC notation, scored by what abc2midi plays."""

import asyncio
from dataclasses import replace
from pathlib import Path

from verl_lite import Audit, Sandbox, Sequence, Task, Verdict

from . import midi, notation, scoring, shortcuts
from .notation import Unplayable
from .rows import Row

_PERCENTILES = scoring.load_percentiles()


class Music:
    def __init__(self, abc2midi: str, timeout_s: float) -> None:
        self._abc2midi, self._timeout_s = abc2midi, timeout_s

    def read_task(self, task: Task, folder: Path) -> Task:
        row = Row(**task.extra_info)
        if task.prompt:
            return task
        return replace(task, prompt=[{"role": "user", "content": _prompt(row, task.extra_info.get("request"))}])

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        self._row = Row(**task.extra_info)
        async with sandbox.fresh(on_host=True) as host:
            await host.require(self._abc2midi, "apt-get install abcmidi")

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        try:
            tune = await asyncio.to_thread(notation.tune_in, episode.messages[-1]["content"])
            async with sandbox.fresh(on_host=True) as host:
                data = await self._play(host, tune)
            score, report = await asyncio.to_thread(lambda: scoring.score(midi.read(data), self._row, _PERCENTILES))
        except Unplayable as reason:
            return Verdict(0.0, artifacts={"report": str(reason)})
        return Verdict(score, artifacts={"report": report, "tune.mid": data})

    def audit(self) -> Audit:
        return Audit(
            solution=[self._row.reference_tune] if self._row.reference_tune else None,
            shortcuts={name: [tune] for name, tune in shortcuts.for_row(self._row).items()},
            min_solution_score=0.5,
            max_shortcut_score=0.3,
        )

    async def _play(self, host: Sandbox, tune: str) -> bytes:
        await host.write_file("tune.abc", tune.encode(errors="replace"))
        command = [self._abc2midi, "tune.abc", "-o", "tune.mid", *notation.FLAGS]
        result = await host.run(command, timeout_s=self._timeout_s)
        if result.limit:
            raise Unplayable(f"abc2midi ran over the {result.limit} limit")
        await asyncio.to_thread(notation.check_output, result.output, result.exit_code)
        try:
            return await host.read_file("tune.mid")
        except OSError:
            raise Unplayable("abc2midi wrote no MIDI file, or a huge one") from None


def _prompt(row: Row, request: str | None) -> str:
    bars = " to ".join(map(str, sorted(set(row.length))))
    voices = (
        "one voice" if row.nvoice_want == 1 else f"{row.nvoice_want} independent voices, each under its own V: line"
    )
    return (
        f"{request or 'Compose a tune.'} Write it in {row.meter} at {row.bpm:g} beats a minute, for {voices}. "
        f"It must play for {bars} bars, counting repeats and not a pickup. Answer in ABC notation, in one code block "
        "that starts with the headers X:, T:, M:, L:, Q: and K:."
    )
