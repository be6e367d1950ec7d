"""The sampler and its buffer on a virtual clock."""

import dataclasses
import heapq
import json
import random
from collections import Counter

import pytest

from tests.support.config import make_config
from tests.support.episodes import sample
from verl_lite.errors import RunError
from verl_lite.schedule.cursor import TaskCursor
from verl_lite.schedule.sampler import Sampler, SamplerState

SOURCES = ["fast", "slow"] * 20


def sampler_for(overrides=None, steps=100, step=0, state=None):
    config = make_config({"data.train_batch_size": 4} | (overrides or {}))
    return Sampler(config, SOURCES, steps, step, state or SamplerState())


def simulate(seed, staleness, policy="wait", overlap=True, steps=100, restarts=False):
    """Yields the sampler and each batch. Slow tasks take ten times as long, and some groups are rejected."""
    rng = random.Random(seed)
    overrides = {"rollout.max_staleness": staleness, "rollout.late_policy": policy}
    sampler, now, events = sampler_for(overrides, steps), 0.0, []

    def admit():
        for draw in sampler.draw():
            duration = rng.lognormvariate(0, 0.5) * (10 if draw.source == "slow" else 1)
            scores = rng.choices([(0.1, 0.9), (0.7, 0.7), (None, 0.3)], [7, 2, 1])[0]
            heapq.heappush(events, (now + duration, draw.id, sample(scores, draw, sampler.buffer.engine_version)))

    def finish_next():
        nonlocal now
        now, _, finished = heapq.heappop(events)
        if finished.draw in sampler.buffer.running:
            sampler.finish(finished)
            admit()

    for version in range(steps):
        if restarts and rng.random() < 0.1:
            state = SamplerState(**json.loads(json.dumps(dataclasses.asdict(sampler.state()))))
            sampler, events = sampler_for(overrides, steps, version, state), []
        sampler.buffer.engine_version = version
        admit()
        while not (taken := sampler.take()):
            finish_next()
        admit()
        yield sampler, version, taken[0]
        end_of_update = now + overlap
        while events and events[0][0] < end_of_update:
            finish_next()
        now = end_of_update


@pytest.mark.parametrize("policy", ["wait", "drop"])
@pytest.mark.parametrize("staleness", [0, 1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_and_every_draw_is_accounted_for(seed, staleness, policy):
    trained = []
    for sampler, version, batch in simulate(seed, staleness, policy, overlap=seed % 2, restarts=seed > 1):
        assert all(0 <= version - group.oldest_version <= staleness for group in batch)
        assert len(batch) == 4 if policy == "drop" or staleness == 0 else len(batch) >= 2
        trained += [group.draw for group in batch]
        for source, counts in sampler.ledger().items():
            assert counts.pop("drawn") == sum(counts.values())
            assert counts["trained"] == sum(draw.source == source for draw in trained)
        assert len(sampler.buffer.pending()) <= 4 * (staleness + 1)
    assert len(trained) == len({draw.id for draw in trained}) == 400 + sampler.buffer.surplus
    assert all(counts["filtered"] and counts["failed"] for counts in sampler.ledger().values())


def test_slow_tasks_keep_their_share_unless_late_groups_are_dropped():
    def slow_share_and_drops(policy):
        *_, (sampler, _, _) = simulate(0, 2, policy, steps=400)
        slow, fast = sampler.ledger()["slow"], sampler.ledger()["fast"]
        return slow["trained"] / slow["drawn"], fast["trained"] / fast["drawn"], slow["dropped"]

    slow, fast, dropped = slow_share_and_drops("wait")
    assert dropped == 0 and slow == pytest.approx(fast, abs=0.05)
    slow, fast, dropped = slow_share_and_drops("drop")
    assert dropped > 0 and slow < fast - 0.05


def test_a_step_waits_for_due_groups_takes_them_all_and_repays_the_surplus():
    sampler = sampler_for({"rollout.max_staleness": 1, "data.train_batch_size": 2})
    first = sampler.draw()
    assert len(first) == 4
    for draw in first[:2]:
        sampler.finish(sample((0.7, 0.7), draw))
    first = first[2:] + sampler.draw()
    sampler.buffer.train_version = sampler.buffer.engine_version = 1  # as after a step that took other groups
    for draw in first[:3]:
        sampler.finish(sample((0.1, 0.9), draw))
    assert sampler.take() is None
    sampler.finish(sample((0.1, 0.9), first[3]))
    assert len(sampler.take()[0]) == 4
    sampler.buffer.engine_version = 2
    assert len(sampler.draw()) == 2


def test_a_dropped_task_is_drawn_again():
    sampler = sampler_for({"rollout.max_staleness": 1, "data.train_batch_size": 1, "rollout.late_policy": "drop"})
    late, quick = sampler.draw()
    for version in (0, 1):
        sampler.finish(sample((0.1, 0.9), quick, version))
        _, dropped = sampler.take()
        sampler.buffer.engine_version = version + 1
        quick = sampler.draw()[0]
    assert dropped == [late]
    assert quick.task_index == late.task_index and quick.id != late.id


@pytest.mark.parametrize(
    ("scores", "diagnosis"), [((0.7, 0.7), r"equal: 0\.7 in 128 groups"), ((None, None), "256 of their 256.*boom")]
)
def test_rejecting_everything_ends_with_a_diagnosis(scores, diagnosis):
    sampler = sampler_for()
    with pytest.raises(RunError, match=diagnosis):
        for _ in range(100):
            for draw in sampler.draw():
                sampler.finish(sample(scores, draw))


def test_each_epoch_has_every_task_once_in_a_new_order_and_a_position_restores_it():
    cursor = TaskCursor(10, True, seed=3)
    order = [cursor.next() for _ in range(20)]
    assert Counter(order[:10]) == Counter(order[10:]) == Counter(range(10)) and order[:10] != order[10:]
    assert [TaskCursor(10, True, 3, position).next() for position in range(20)] == order
    assert [TaskCursor(3, False, 3, position).next() for position in range(4)] == [0, 1, 2, 0]
