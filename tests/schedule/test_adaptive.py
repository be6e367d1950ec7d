"""Adaptive rollout, on tasks with known pass rates and a virtual clock."""

import dataclasses
import heapq
import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from tests.support.episodes import episode, sample
from tests.support.mixes import config_for, mix, saved
from verl_lite.algo.method import Method
from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.trajectory import Draw, Sample
from verl_lite.preflight.method_checks import refuse_mismatches
from verl_lite.schedule.dispatch import Capacity, Dispatcher, Progress
from verl_lite.schedule.lengths import Lengths
from verl_lite.schedule.plan import plan_step
from verl_lite.schedule.sampler import Sampler
from verl_lite.schedule.scheduler import Scheduler
from verl_lite.schedule.state import SamplerState

ADAPTIVE = {"rollout.adaptive.enable": True, "rollout.n": 16, "rollout.max_staleness": 0}
MIXED = [0.0, 1.0, 0.4, 0.0, 1.0] * 8


class Simulation:
    """Task i passes with the probability `rates[i]`, which a test may change. `timing` seeds the delays alone."""

    def __init__(self, rates, overrides=None, labels=None, timing=0, slots=2**40, **options):
        self.rates, self.config = rates, config_for(ADAPTIVE | (overrides or {}))
        self.labels, self._slots, self._options = labels or ["default"] * len(rates), slots, options
        self.rounds = defaultdict(list)  # the sizes, by draw
        self._delays, self._now, self._ties = random.Random(timing), 0.0, itertools.count()
        self.restart(SamplerState(), step=0)

    def restart(self, state, step):
        self.sampler = Sampler(self.config, self.labels, 10**6, step, state)
        limits = {name: [100] for name in self.config.weights}
        self.scheduler = Scheduler(self.config, self.sampler, Capacity(2, self._slots), limits, **self._options)
        self._events = []

    def step(self):
        self.sampler.advance(self.sampler.train_version)
        while not (batch := self.scheduler.take(self._now)):
            cancelled = self.scheduler.cancelled()
            self._events = sorted(event for event in self._events if event[2].draw not in cancelled)
            for order in self.scheduler.admit():
                self._play(order)
            self._now, _, group = heapq.heappop(self._events)
            self.scheduler.finish(group)
        return batch.samples

    def _play(self, order):
        self.rounds[order.draw].append(len(order.replicas))
        members = range(order.earlier_attempts, order.earlier_attempts + len(order.replicas))
        rate = self.rates[order.draw.task_index]
        scores = [float(random.Random(f"{order.seed} {member}").random() < rate) for member in members]
        end = self._now + self._delays.lognormvariate(0, 1)
        heapq.heappush(self._events, (end, next(self._ties), sample(scores, order.draw, order.version)))

    def attempts(self):
        return sum(map(sum, self.rounds.values()))

    def visits(self, task):
        return [sizes for draw, sizes in self.rounds.items() if draw.task_index == task]


def after(steps, *arguments, **options):
    simulation = Simulation(*arguments, **options)
    simulation.batches = [simulation.step() for _ in range(steps)]
    return simulation


def test_the_same_batches_take_far_fewer_attempts_on_tasks_of_mixed_difficulty():
    adaptive, fixed = (after(20, MIXED, {"rollout.adaptive.enable": enable}) for enable in (True, False))
    assert all(len(batch) == 4 and min(group.attempts for group in batch) >= 16 for batch in adaptive.batches)
    assert adaptive.attempts() < 0.4 * fixed.attempts()


def test_a_run_whose_rewards_always_differ_is_unchanged():
    adaptive, fixed = (after(10, [0.5] * 9, {"rollout.adaptive.enable": enable}) for enable in (True, False))
    assert adaptive.batches == fixed.batches and adaptive.rounds == fixed.rounds


def test_tasks_rest_ever_longer_and_an_unsolved_one_gets_ever_more_attempts():
    simulation = after(28, [1.0, 0.0, 0.5], {"data.train_batch_size": 1, "data.shuffle": False})
    # They are played in epochs 1, 3, 7, 15 and 23.
    assert simulation.visits(0) == [[16], [4], [4], [4], [4]]
    assert simulation.visits(1) == [[16], [4, 4], [4, 4, 8], [4, 4, 8, 16], [4, 4, 8, 16]]


def test_a_task_that_has_passed_before_gets_attempts_until_its_rewards_differ():
    simulation = after(1, [0.5], {"data.train_batch_size": 1, "rollout.adaptive.max_n": 4096})
    simulation.rates = [0.005]
    groups = [simulation.step()[0] for _ in range(10)]
    assert len(simulation.visits(0)) == 11 and max(group.attempts for group in groups) > 100
    assert all(any(group.scores[-16:]) and not any(group.scores[:-16]) for group in groups)


@pytest.mark.parametrize("before", [0.0, 1.0], ids=["grown into", "forgotten"])
def test_a_resting_task_comes_back(before):
    simulation = after(30, [before, 0.5], {"data.train_batch_size": 1})
    simulation.rates = [0.5, 0.5]
    trained = Counter(simulation.step()[0].draw.task_index for _ in range(60))
    assert trained[0] > 20


@pytest.mark.parametrize("seed", range(12))
def test_shares_staleness_and_the_ledger_hold_under_delays_and_restarts(seed):
    rng, staleness, policy = random.Random(seed), (0, 1, 4)[seed % 3], ("wait", "drop")[seed % 4 == 3]
    overrides = mix(mixed=3, varied=1) | {"rollout.max_staleness": staleness, "rollout.late_policy": policy}
    labels = ["mixed"] * len(MIXED) + ["varied"] * 5
    simulation = Simulation(MIXED + [0.5] * 5, overrides, labels, timing=seed, slots=rng.choice([12, 2**40]))
    trained = []
    for version in range(20):
        if rng.random() < 0.2:
            finished = simulation.scheduler.finished()
            simulation.restart(saved(simulation.sampler), version)
            simulation.sampler.replay(finished)
        batch = simulation.step()
        assert all(version - group.oldest_version <= staleness and group.attempts >= 16 for group in batch)
        trained += [group.draw for group in batch]
        for counts in simulation.sampler.ledger().values():
            assert counts.pop("drawn") == sum(counts.values())
    assert len(set(trained)) == len(trained)
    counts = Counter(draw.source for draw in trained)
    assert {name: counts[name] - simulation.sampler.quotas.surplus[name] for name in counts} == {
        "mixed": 60,
        "varied": 20,
    }


def test_in_lockstep_neither_timing_nor_a_restart_changes_a_batch():
    expected = after(12, MIXED, lockstep=True).batches
    simulation = after(5, MIXED, lockstep=True, timing=1)
    assert simulation.sampler.curriculum.resting
    simulation.restart(saved(simulation.sampler), step=5)
    assert simulation.batches + [simulation.step() for _ in range(7)] == expected


def test_scores_that_compare_a_group_get_it_whole_and_its_tasks_still_rest():
    simulation = after(20, MIXED, scored_together={None})
    assert {tuple(sizes) for sizes in simulation.rounds.values()} == {(16,)}
    assert len(simulation.visits(0)) < len(simulation.visits(2)) / 2


def test_a_source_starves_only_after_as_many_attempts_as_with_whole_groups():
    simulation = Simulation([1.0] * 10, {"algorithm.max_rejected_groups": 50})
    with pytest.raises(RunError, match="groups in a row were rejected"):
        simulation.step()
    assert 50 * 16 <= simulation.attempts() <= 55 * 16


@pytest.mark.parametrize("mode", ["prompt-mean", "token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_a_prompt_with_more_attempts_weighs_no_more(mode):
    method = Method(config_for({"rollout.n": 4, "actor.loss_agg_mode": mode}))

    def weights_of_prompts(hard_scores):
        [items] = plan_step([sample([0, 1, 0, 1], 0), sample(hard_scores, 1)], method)
        tokens = [item.weight * item.episode.response_length for item in items]
        return np.bincount([item.draw.id for item in items], tokens)

    assert weights_of_prompts([0] * 11 + [1]) == pytest.approx(weights_of_prompts([0, 0, 0, 1]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rollout.adaptive.max_n": 8}, "at least rollout.n"),
        ({"rollout.adaptive.enable": False, "rollout.adaptive.trial_n": 2}, "need rollout.adaptive.enable=true"),
        ({"rollout.adaptive.trial_n": 2, "algorithm.filter_groups.enable": False}, "the default group filter"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        refuse_mismatches(Method(config_for(ADAPTIVE | overrides)))


def test_games_that_never_began_count_beside_the_numbered_ones():
    def games(numbers):
        return [dataclasses.replace(episode(0), player=player, game=game) for game in numbers for player in "ab"]

    episodes = [*games(range(4)), *[episode(None)] * 4, *games(range(8, 16))]
    assert Sample(Draw(0, 0, "default"), tuple(episodes)).attempts == 16


def test_only_whole_groups_retire_a_task():
    simulation = after(10, [1.0, 0.5], {"data.train_batch_size": 1, "mixer.retire_after": 2})
    assert simulation.visits(0) == [[16], [4, 12]] and simulation.sampler.curriculum.retired == {0}


def test_a_late_report_of_one_round_frees_nothing_of_the_next():
    dispatcher = Dispatcher(Capacity(1), 4, Lengths([100]))
    dispatcher.place(7, 0, 2)
    dispatcher.release(7, [10, 10])
    dispatcher.place(7, 0, 2, earlier_attempts=2)
    for earlier_attempts, running in ((0, 2), (2, 0)):
        dispatcher.observe([Progress([7], np.array([[10, 10, 0, 0]]), np.ones((1, 4), bool), [earlier_attempts])])
        assert dispatcher.episodes.tolist() == [running]


def baselines_and_gradients(rates, overrides):
    """Return, for each pass rate, the mean baseline of its trained groups and their share of the whole gradient.

    The gradient is in the logit of the task's pass rate, where a group's is the mean of advantage × (reward − rate).
    """
    tasks = rates * 8
    baselines = defaultdict(list)
    gradients = Counter()
    for group in itertools.chain(*after(150, tasks, {"data.train_batch_size": 8} | overrides).batches):
        rate = tasks[group.draw.task_index]
        rewards = np.array(group.scores)
        baselines[rate].append(rewards.mean())
        gradients[rate] += np.mean((rewards - rewards.mean()) * (rewards - rate))
    shares = [gradients[rate] / gradients.total() for rate in rates]
    return np.array([np.mean(baselines[rate]) for rate in rates]), np.array(shares)


def test_stopping_on_outcomes_moves_the_baseline_little_and_favours_middling_tasks():
    rates = [0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97]
    fixed_baselines, fixed_shares = baselines_and_gradients(rates, {"rollout.adaptive.enable": False})
    baselines, shares = baselines_and_gradients(rates, {})
    print(np.array([rates, fixed_baselines, baselines, fixed_shares, shares]).round(3))
    assert np.abs(baselines - fixed_baselines).max() < 0.04
    assert np.abs(shares - fixed_shares).max() < 0.06
    assert shares[0] > 0.3 * fixed_shares[0] and 0 < shares[-1] < fixed_shares[-1]


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 4])
def test_rounds_cost_time_on_hard_new_tasks_if_a_small_one_takes_as_long_as_a_large_one(staleness):
    """This is why adaptive rollout is not the default."""
    costs = []
    for is_adaptive in (False, True):
        keys = {"data.train_batch_size": 8, "rollout.max_staleness": staleness, "rollout.adaptive.enable": is_adaptive}
        runs = [after(30, [0.03, 0.1, 0.02, 0.0] * 1000, keys, timing=timing) for timing in range(3)]
        costs.append(np.mean([(run._now, run.attempts()) for run in runs], axis=0))
    seconds, attempts = costs[1] / costs[0]
    print(f"At staleness {staleness}: {seconds:.2f}× the time and {attempts:.2f}× the attempts")
    assert seconds > 1.2 and 0.8 < attempts < 1
