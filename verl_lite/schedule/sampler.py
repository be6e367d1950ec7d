"""The dynamic sampler: draws tasks, replaces rejected groups, and accounts for every draw."""

from collections import Counter
from dataclasses import dataclass, field

from verl_lite.config.schema import Config
from verl_lite.errors import RunError
from verl_lite.schedule.buffer import StalenessBuffer
from verl_lite.schedule.credit import rejection
from verl_lite.schedule.cursor import TaskCursor
from verl_lite.trajectory import Draw, Sample

_OUTCOMES = ("drawn", "trained", "filtered", "failed", "dropped")


@dataclass(frozen=True)
class SamplerState:
    """What a checkpoint keeps. `pending` has the id and task of each draw that was not trained yet."""

    position: int = 0
    next_draw: int = 0
    surplus: int = 0
    queued: list[int] = field(default_factory=list)
    pending: list[tuple[int, int]] = field(default_factory=list)
    ledger: dict[str, dict[str, int]] = field(default_factory=dict)

    def for_other_tasks(self) -> "SamplerState":
        """Positions in the old tasks mean nothing in the new ones, so the order and the ledger start afresh."""
        return SamplerState(next_draw=self.next_draw)


class Sampler:
    """For each source, drawn = trained + filtered + failed + dropped + pending."""

    def __init__(self, config: Config, sources: list[str], total_steps: int, step: int, state: SamplerState) -> None:
        """`sources[i]` is the source of task i."""
        batch_size = config.data.train_batch_size
        self.buffer = StalenessBuffer(
            batch_size,
            config.rollout.max_staleness,
            total_steps,
            drop_late=config.rollout.late_policy == "drop",
            version=step,
            surplus=state.surplus,
        )
        self._cursor = TaskCursor(len(sources), config.data.shuffle, config.trainer.seed, state.position, state.queued)
        self._sources = sources
        self._next_draw = state.next_draw
        self._to_restart = [Draw(draw_id, task, sources[task]) for draw_id, task in state.pending]
        self._ledger = {source: Counter(state.ledger.get(source, {})) for source in sorted({*sources, *state.ledger})}
        self._config = config
        self._max_rejected = config.algorithm.max_rejected_groups or max(128, 8 * batch_size)
        self._rejected_in_a_row: list[Sample] = []

    def draw(self) -> list[Draw]:
        """Every draw that may start now."""
        draws = [self._to_restart.pop(0) if self._to_restart else self._new_draw() for _ in range(self.buffer.room())]
        for draw in draws:
            self.buffer.start(draw)
        return draws

    def finish(self, sample: Sample) -> bool:
        """Whether the group is accepted. Raises RunError once too many in a row were not."""
        reason = rejection(sample, self._config)
        if reason is None:
            self.buffer.accept(sample)
            self._rejected_in_a_row.clear()
            return True
        self.buffer.reject(sample.draw)
        self._ledger[sample.draw.source][reason] += 1
        self._rejected_in_a_row.append(sample)
        if len(self._rejected_in_a_row) >= self._max_rejected:
            raise RunError(_diagnose(self._rejected_in_a_row))
        return False

    def take(self) -> tuple[list[Sample], list[Draw]] | None:
        """The next batch and the draws that it made too late, or None while it has to wait."""
        batch = self.buffer.take()
        if batch is None:
            return None
        for sample in batch:
            self._ledger[sample.draw.source]["trained"] += 1
        late = self.buffer.expire()
        for draw in late:
            self._ledger[draw.source]["dropped"] += 1
            self._cursor.queued.append(draw.task_index)
        return batch, late

    def ledger(self) -> dict[str, dict[str, int]]:
        pending = Counter(draw.source for draw in self._pending())
        return {
            source: {outcome: counts[outcome] for outcome in _OUTCOMES} | {"pending": pending[source]}
            for source, counts in self._ledger.items()
        }

    def state(self) -> SamplerState:
        return SamplerState(
            position=self._cursor.position,
            next_draw=self._next_draw,
            surplus=self.buffer.surplus,
            queued=list(self._cursor.queued),
            pending=[(draw.id, draw.task_index) for draw in self._pending()],
            ledger={source: dict(counts) for source, counts in self._ledger.items()},
        )

    def _pending(self) -> list[Draw]:
        return self.buffer.pending() + self._to_restart

    def _new_draw(self) -> Draw:
        task = self._cursor.next()
        draw = Draw(self._next_draw, task, self._sources[task])
        self._next_draw += 1
        self._ledger[draw.source]["drawn"] += 1
        return draw


def _diagnose(rejected: list[Sample]) -> str:
    lines = [f"{len(rejected)} groups in a row were rejected (algorithm.max_rejected_groups)."]
    episodes = [episode for sample in rejected for episode in sample.episodes]
    if errors := [episode.verdict.error for episode in episodes if episode.verdict.score is None]:
        lines.append(f"{len(errors)} of their {len(episodes)} episodes got no score, last with {errors[-1]}.")
    if masked := sum(episode.turns > 0 and not episode.trained_length for episode in episodes):
        lines.append(f"algorithm.penalties masked every turn of {masked} episodes.")
    rewards = [set(sample.rewards) for sample in rejected if len(sample.scored) > 1]
    if equal := Counter(own.pop() for own in rewards if len(own) == 1):
        common = ", ".join(f"{score:g} in {count} groups" for score, count in equal.most_common(3))
        truncated = sum(episode.truncated for episode in episodes) / len(episodes)
        lines.append(
            f"All rewards of a group were equal: {common}. {truncated:.0%} of the episodes reached "
            "data.max_response_length. Check the reward with `verl-lite score`, use easier or harder tasks, "
            "raise rollout.n, or set algorithm.filter_groups.enable=false."
        )
    return " ".join(lines)
