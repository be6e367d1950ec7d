"""The environment of the music recipe: one reply with a tune in ABC notation, scored by what abc2midi plays.

Start reading here. It shows a single-turn task whose verifier runs a program in a sandbox. rows.py has the fields of a
row, and prompts.py reads the constraints in its prompt. notation.py finds the tune in the reply, and midi.py reads what
was played. scoring.py scores that by its features (features.py), by how its melody moves (habits.py) and by the
constraints (constraints.py). shortcuts.py and walks.py have the tunes that the audit tries.
"""

import asyncio
from dataclasses import replace
from pathlib import Path

from verl_lite import Audit, Sandbox, Sequence, Task, Verdict

from . import midi, notation, prompts, scoring, shortcuts
from .notation import Unplayable
from .rows import TuneRow


class Music:
    """One episode of composing, with no tools. Its arguments are `agent.env_kwargs`, which config.yaml explains."""

    row_fields = (*TuneRow.model_fields, "request")

    def __init__(self, abc2midi: str, timeout_s: float) -> None:
        self._abc2midi = abc2midi
        self._timeout_s = timeout_s
        self._corpus = scoring.load_corpus()

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row against its prompt, which is first written from its constraints if it has none."""
        if not task.prompt:
            text = prompts.write_prompt(TuneRow(**task.extra_info), task.extra_info.get("request"))
            task = replace(task, prompt=[{"role": "user", "content": text}])
        _row_of(task)
        return task

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        """Check that abc2midi is installed. Otherwise every tune would fail, and the model would be blamed."""
        self._row = _row_of(task)
        async with sandbox.fresh(on_host=True) as host:
            await host.require(self._abc2midi, "apt-get install abcmidi")

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        """Play the reply's tune, and score it from 0 to 1. A reply that cannot be played scores 0."""
        artifacts: dict[str, str | bytes] = {"constraints": self._row.summary}
        try:
            tune = await asyncio.to_thread(notation.tune_in, episode.response)
            async with sandbox.fresh(on_host=True) as host:
                midi_file = await self._play(host, tune)
                as_written = await self._as_written(host, tune)
            # Slow work goes to a thread, since many episodes share this event loop.
            score, report = await asyncio.to_thread(self._score, midi_file, as_written)
        except Unplayable as reason:
            return Verdict(0.0, artifacts=artifacts | {"report": str(reason)})
        return Verdict(score, artifacts=artifacts | {"report": report, "tune.mid": midi_file})

    def audit(self) -> Audit:
        """Return the replies that `verl-lite audit` tries, and the scores that they must reach or stay within."""
        return Audit(
            solution=[self._row.reference_tune] if self._row.reference_tune else None,
            shortcuts={name: [tune] for name, tune in shortcuts.for_row(self._row).items()},
            min_solution_score=0.5,
            max_shortcut_score=0.3,
        )

    async def _play(self, host: Sandbox, tune: str) -> bytes:
        """Return the tune's MIDI file. abc2midi runs in a sandbox, since the model wrote its input."""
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

    async def _as_written(self, host: Sandbox, tune: str) -> midi.Piece | None:
        """Return the piece without its repeats, if it has any and the prompt does not say that they count."""
        plain_tune = notation.without_repeats(tune)
        if self._row.counts_repeats or plain_tune == tune:
            return None
        try:
            return await asyncio.to_thread(midi.read, await self._play(host, plain_tune))
        except Unplayable:  # The tune itself was played, so its length as played still counts.
            return None

    def _score(self, midi_file: bytes, as_written: midi.Piece | None) -> tuple[float, str]:
        return scoring.score(midi.read(midi_file), self._row, self._corpus, as_written)


def _row_of(task: Task) -> TuneRow:
    """Return the constraints of a task's fields and of the user's last message."""
    requests = [message["content"] for message in task.prompt if message["role"] == "user"]
    if not (requests and isinstance(requests[-1], str)):
        raise ValueError("the prompt needs a message of the user that is text")
    return prompts.read_row(task.extra_info, requests[-1])
