"""The dynamic sampler: it draws each source's tasks, replaces rejected groups, and accounts for every draw.

A group whose episodes all get the same reward has no advantages, and so teaches nothing. Dynamic sampling rejects such
a group and draws another task from the same source, until the source has met its quota for the batch.

The caller repeats these calls, in any interleaving: `peek` and `start` to begin a group, `finish` when one is scored,
`take` for a batch, and `advance` once the engines have new weights.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from verl_lite.algo.method import Method
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError
from verl_lite.core.partial import PartialGroup
from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Draw, Sample
from verl_lite.schedule.credit import Rejection, rejection
from verl_lite.schedule.curriculum import Curriculum
from verl_lite.schedule.cursor import TaskCursor
from verl_lite.schedule.mixer import Mixer
from verl_lite.schedule.quotas import Quotas
from verl_lite.schedule.source import SourceQueue
from verl_lite.schedule.state import SamplerState, SourceState

log = logging.getLogger(__name__)
_OUTCOMES = ("drawn", "trained", "filtered", "failed", "dropped")


class Sampler:
    """Decides which task is played next, and which groups make the next batch.

    Its ledger loses no draw: drawn = trained + filtered + failed + dropped + pending. A *filtered* group had nothing to
    teach, a *failed* one lacked scores, and a *dropped* one became too stale or belonged to a source that was given up.

    A *label* is the `source` of a task, and the ledger is kept by label. In a mix, labels are the names of its
    sources. Without a mix, tasks may have many labels, and all of them are drawn as one source.
    """

    def __init__(self, config: Config, labels: list[str], total_steps: int, step: int, state: SamplerState) -> None:
        """`labels[i]` is the label of task i. `step` and `state` are those of the checkpoint that the run resumes."""
        self.engine_version = step  # No token that is sampled from now on is older.
        self.train_version = step  # the version that the next batch trains
        self.abandoned: list[Draw] = []  # These were dropped, and the caller must cancel those that are running.
        self.skipped: list[str] = []  # the sources that were given up
        self.curriculum = Curriculum(config.mixer.retire_after, state.tasks)
        self.method = Method(config)
        self._config = config
        self._labels = labels
        self._total_steps = total_steps
        self._ledger = {label: Counter(state.ledger.get(label, {})) for label in sorted({*labels, *state.ledger})}

        tasks: dict[str, list[int]] = {}  # by source
        for index, label in enumerate(labels):
            tasks.setdefault(config.mixed_as(label), []).append(index)
        saved = {name: state.sources.get(name, SourceState(state.next_draw + i)) for i, name in enumerate(tasks)}
        self.sources = {name: self._restore(name, tasks[name], saved[name]) for name in tasks}
        self.quotas = Quotas(
            config.data.train_batch_size,
            config.weights,
            horizon=config.rollout.max_staleness + 1,
            carry={name: source.carry for name, source in saved.items()},
            surplus={name: source.surplus for name, source in saved.items()},
        )
        paces = {name: replace(source.pace) for name, source in saved.items()}  # The mixer changes these copies.
        self.mixer = Mixer(config.mixer, config.rollout.max_staleness, paces)
        self._may_start: dict[str, float] = {}  # the sources that may start a group, with their weights in the mixer
        self._turn: str | None = None  # the source that starts the next group
        self._replan()
        for name in tasks:
            if name in config.weights:
                self._starve_if_all_retired(name)
            else:  # Its weight is 0, but a checkpoint may have draws of it.
                self._drop_pending(name)

    def advance(self, version: int) -> None:
        """Note that the engines now have `version`. Its groups can go into later batches, so more may start."""
        self.engine_version = version
        self._replan()

    def peek(self) -> Draw | None:
        """Return the draw that should start next, or None if no source may start one.

        It stays the next one until `start` is called, so small episodes cannot overtake a large one that awaits room.
        """
        if self._turn not in self._may_start:
            self._turn = self.mixer.pick(self._may_start) if self._may_start else None
        if self._turn is None:
            return None
        source = self.sources[self._turn]
        if not source.unstarted:
            task = source.cursor.next(self.curriculum.skips_turn)
            source.unstarted.append(self._new_draw(source, task))
        return source.unstarted[0]

    def start(self) -> PartialGroup | None:
        """Start the draw that `peek` gave. Return the partial group that it goes on from, if a checkpoint had one."""
        assert self._turn
        name = self._turn
        self._turn = None
        source = self.sources[name]
        draw = source.unstarted.popleft()
        partial_group = source.partial_groups.pop(draw, None)
        if partial_group and partial_group.oldest_version < self._oldest_trainable_version():
            partial_group = None  # It has waited too long for its turn, so the draw starts afresh.
        if partial_group:
            source.buffer.start(draw, partial_group.oldest_version)
            source.continued += 1
        else:
            source.buffer.start(draw, self.engine_version)
        self._update_may_start(name)
        return partial_group

    def finish(self, sample: Sample) -> bool:
        """Take a scored group, and return whether it is accepted. Too many rejections or failures starve its source."""
        name = self._config.mixed_as(sample.draw.source)
        source = self.sources[name]
        # This comes first, so that the draw is still pending if a user's filter or estimator raises an error.
        reason = self.rejection(sample)
        del source.buffer.running[sample.draw]
        rollout = self._config.rollout
        is_adaptive = self.method.adapts_rollout(sample.draw.source)
        self.curriculum.record(sample, max_rest=rollout.adaptive.max_rest if is_adaptive else 0)
        if reason:
            self._ledger[sample.draw.source][reason] += 1
            source.rejected_in_a_row.append(sample)
            source.rejected_count += min(1, sample.attempts / rollout.n) if is_adaptive else 1
        else:
            source.buffer.ready.append(sample)
            source.rejected_in_a_row.clear()
            source.rejected_count = 0

        seconds = sample.rollout_s + sample.grading.seconds
        all_budgets_changed = self.mixer.observe(name, accepted=not reason, seconds=seconds)
        for changed in self.quotas.shares if all_budgets_changed else [name]:
            self._update_may_start(changed)

        share = self.quotas.shares[name]
        source.failures.add(sample, share)
        source.broken_reward.add(sample)
        max_rejected_groups = self._config.algorithm.max_rejected_groups or max(128, 8 * share)
        diagnosis = source.diagnose(max_rejected_groups, self._config.trainer.max_failure_rate)
        if diagnosis:
            self.starve(name, diagnosis)
        elif sample.draw.task_index in self.curriculum.retired:
            self._starve_if_all_retired(name)
        return not reason

    def rejection(self, sample: Sample) -> Rejection | None:
        """Return why a group would not be trained on, or None if it would."""
        return rejection(sample, self.method)

    def top_up(self, samples: list[Sample]) -> None:
        """Fill the first batch with groups that another run has stored, as new draws. No group may have started yet."""
        for sample in sorted(samples, key=lambda sample: sample.draw.id):
            if self._can_use_stored(sample, batches=1):
                source = self._source_of(sample.draw)
                source.cursor.used.add(sample.draw.task_index)
                source.add_stored(replace(sample, draw=self._new_draw(source, sample.draw.task_index)))
        self._replan()

    def replay(self, groups: Sequence[Sample | PartialGroup]) -> None:
        """Use a checkpoint's groups for its pending draws, unless they are too stale. No group may have started yet."""
        for group in sorted(groups, key=lambda group: (group.oldest_version, group.draw.id)):
            source = self._source_of(group.draw)
            batches_left = group.oldest_version - self._oldest_trainable_version() + 1
            if batches_left <= 0 or group.draw not in source.unstarted:
                continue
            if isinstance(group, PartialGroup):
                source.partial_groups[group.draw] = group
            elif self._can_use_stored(group, batches_left):
                source.unstarted.remove(group.draw)
                source.add_stored(group)
        for source in self.sources.values():
            # Partial groups have old tokens and are due first, so they start first.
            fresh_draws = [draw for draw in source.unstarted if draw not in source.partial_groups]
            source.unstarted = deque([*source.partial_groups, *fresh_draws])
        self._replan()

    def awaited(self) -> list[str]:
        """Return the sources that the next batch waits for: those that are short, or still run a group that is due."""
        short = self.short()
        due = self._due_version()
        return [name for name in self.quotas.coming if name in short or self.sources[name].buffer.is_running(due)]

    def short(self) -> list[str]:
        """Return the sources that have fewer ready groups than their quota for the next batch."""
        coming = self.quotas.coming
        return [name for name, quotas in coming.items() if len(self.sources[name].buffer.ready) < quotas[0]]

    def take(self) -> list[Sample] | None:
        """Return the next batch, or None while it has to wait."""
        if self.awaited():
            return None
        due = self._due_version()
        taken = {name: self.sources[name].buffer.take(quotas[0], due) for name, quotas in self.quotas.coming.items()}
        self.quotas.settle({name: len(samples) for name, samples in taken.items()})
        self.train_version += 1
        for name, samples in taken.items():
            for sample in samples:
                self._ledger[sample.draw.source]["trained"] += 1
            too_stale = self.sources[name].buffer.expire(self._oldest_trainable_version())
            self._drop(name, too_stale)
        self._replan()
        return _interleave(list(taken.values()))

    def starve(self, name: str, reason: str) -> None:
        """Give up a source that yields nothing. Raises RunError, unless the run is to go on without it."""
        if not self._config.data.sources:
            raise RunError(reason)
        message = f"the source {name} yields nothing: {reason}"
        if len(self.quotas.shares) == 1:
            raise RunError(message)
        if self._config.mixer.on_starved == "stop":
            raise RunError(f"{message} mixer.on_starved=skip would go on without it.")
        log.warning("%s The run goes on without it, and the others fill its share.", message)
        self.skipped.append(name)
        self.quotas.remove(name)
        self._drop_pending(name)
        self._replan()

    def is_running(self, draw: Draw) -> bool:
        return draw in self._source_of(draw).buffer.running

    def has_partial_group(self, draw: Draw) -> bool:
        """Return whether a checkpoint has the beginning of a draw that has not started again."""
        return draw in self._source_of(draw).partial_groups

    def labels(self) -> list[str]:
        """Return the labels that the ledger counts, in sorted order."""
        return list(self._ledger)

    def ready(self) -> list[Sample]:
        """Return the accepted groups that wait for a batch."""
        return [sample for source in self.sources.values() for sample in source.buffer.ready]

    def partial_groups(self) -> list[PartialGroup]:
        """Return the checkpoint's partial groups that have not started again."""
        return [group for source in self.sources.values() for group in source.partial_groups.values()]

    def ledger(self) -> dict[str, dict[str, int]]:
        """Return, for each label, how many draws there were and what has become of them."""
        pending = Counter(draw.source for source in self.sources.values() for draw in source.pending())
        return {
            label: {outcome: counts[outcome] for outcome in _OUTCOMES} | {"pending": pending[label]}
            for label, counts in self._ledger.items()
        }

    def state(self) -> SamplerState:
        """Return a copy of what a checkpoint keeps."""
        sources = {
            name: SourceState(
                next_draw=source.next_draw,
                pending=[(draw.id, draw.task_index) for draw in source.pending()],
                position=source.cursor.position,
                queued=list(source.cursor.queued),
                used=sorted(source.cursor.used),
                carry=self.quotas.carry.get(name, 0.0),
                surplus=self.quotas.surplus.get(name, 0),
                pace=replace(self.mixer.paces[name]),
            )
            for name, source in self.sources.items()
        }
        return SamplerState(
            next_draw=max(source.next_draw for source in sources.values()),
            sources=sources,
            ledger={label: dict(counts) for label, counts in self._ledger.items()},
            tasks=list(self.curriculum.records.values()),
        )

    def _restore(self, name: str, tasks: list[int], state: SourceState) -> SourceQueue:
        data = self._config.data
        seed = derive_seed(self._config.trainer.seed, name) if data.sources else self._config.trainer.seed
        cursor = TaskCursor(tasks, data.shuffle, seed, state.position, state.queued, state.used)
        unstarted = deque(Draw(draw_id, task, self._labels[task]) for draw_id, task in state.pending)
        return SourceQueue(cursor, state.next_draw, unstarted)

    def _source_of(self, draw: Draw) -> SourceQueue:
        return self.sources[self._config.mixed_as(draw.source)]

    def _can_use_stored(self, sample: Sample, batches: int) -> bool:
        """Return whether a stored group passes the filter, and one of the next `batches` has a place for it."""
        quotas = self.quotas.coming.get(self._config.mixed_as(sample.draw.source), [])
        has_place = len(self._source_of(sample.draw).buffer.ready) < sum(quotas[:batches])
        return has_place and not self.rejection(sample)

    def _oldest_trainable_version(self) -> int:
        """Return the oldest version whose tokens the next batch may hold."""
        return self.train_version - self._config.rollout.max_staleness

    def _due_version(self) -> float:
        """Return the version whose groups the next batch must wait for and take, since it is their last chance."""
        return self._oldest_trainable_version() if self._config.rollout.late_policy == "wait" else -math.inf

    def _replan(self) -> None:
        self.mixer.plan(self.quotas.shares)
        self._may_start.clear()
        for name in self.quotas.shares:
            self._update_may_start(name)

    def _update_may_start(self, name: str) -> None:
        """Let a source start a group if it is within its budget, and the group would find a batch in time."""
        due_at = self.engine_version + self._config.rollout.max_staleness  # for a group that starts now
        last_version = min(due_at, self._total_steps - 1)
        quotas = self.quotas.coming[name][: last_version - self.train_version + 1]
        is_final = due_at >= self._total_steps

        budget = self.mixer.budget(name)
        source_config = self._config.data.sources.get(name)
        if source_config and source_config.max_groups:
            budget = min(budget, source_config.max_groups)

        buffer = self.sources[name].buffer
        if len(buffer.running) < budget and buffer.room(quotas, self.mixer.acceptance(name), is_final=is_final):
            self._may_start[name] = self.mixer.weight(name, len(buffer.ready))
        else:
            self._may_start.pop(name, None)

    def _new_draw(self, source: SourceQueue, task: int) -> Draw:
        draw = Draw(source.next_draw, task, self._labels[task])
        source.next_draw += len(self.sources)
        self._ledger[draw.source]["drawn"] += 1
        return draw

    def _starve_if_all_retired(self, name: str) -> None:
        if all(task in self.curriculum.retired for task in self.sources[name].cursor.tasks):
            self.starve(name, "every task is solved and retired (mixer.retire_after).")

    def _drop_pending(self, name: str) -> None:
        source = self.sources[name]
        self._drop(name, [*source.buffer.expire(math.inf), *source.unstarted])
        source.unstarted.clear()
        source.partial_groups.clear()

    def _drop(self, name: str, draws: list[Draw]) -> None:
        """Count the draws as dropped, and queue their tasks again, so that slow tasks keep their share."""
        for draw in draws:
            self._ledger[draw.source]["dropped"] += 1
            self.sources[name].cursor.queued.append(draw.task_index)
        self.abandoned += draws


def _interleave(samples_by_source: list[list[Sample]]) -> list[Sample]:
    """Spread each source's groups evenly over the batch, so that every mini-batch has the same mix."""
    positioned = []
    for samples in samples_by_source:
        positioned += [((index + 0.5) / len(samples), sample) for index, sample in enumerate(samples)]
    return [sample for _, sample in sorted(positioned, key=lambda pair: pair[0])]
