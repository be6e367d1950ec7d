import dataclasses
import re

import pytest

from tests.support.config import make_config
from verl_lite.agent.phases import PhaseClock
from verl_lite.config.keys import leaves
from verl_lite.metrics.timing import PARTS, Stopwatch, TimeAccount


def test_each_moment_is_divided_among_the_episodes_that_are_at_work():
    now = [0.0]
    clock = PhaseClock(lambda: now[0])
    events = [(0, "a", "sampling"), (0, "b", "sampling"), (4, "b", "tools"), (6, "a", None), (16, "b", "grading")]
    for now[0], episode, phase in [*events, (17, "b", None)]:
        clock.note(episode, "something", phase)
    now[0] = 20
    assert clock.take_seconds() == {"sampling": 4 + 1, "tools": 1 + 10, "grading": 1}
    assert not any(clock.take_seconds().values())


@pytest.mark.parametrize(("hosts", "expected"), [(1, (3, 1, 0, 4)), (4, (6, 2, 0, 0))])
def test_the_wait_for_a_batch_is_divided_by_all_hosts(hosts, expected, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    stopwatch = Stopwatch()
    with stopwatch.time("gen"):
        now[0] = 8
    stopwatch.divide_wait([{"sampling": 3, "tools": 1, "grading": 0}] * hosts)
    metrics = stopwatch.lap(tokens=80, sampled_tokens=16)
    assert tuple(metrics[f"timing_s/gen/{part}"] for part in ("sampling", "tools", "grading", "idle")) == expected
    assert (metrics["perf/throughput"], metrics["perf/sampling_throughput"]) == (10, 2)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("overrides", [{}, {"rollout.max_staleness": 0, "actor.use_torch_compile": True}])
def test_the_largest_cost_comes_with_a_key_that_exists(part, on_gpu, overrides):
    config = make_config(overrides)
    account = TimeAccount(config, on_gpu=on_gpu)
    account.add(dict.fromkeys(PARTS, 1.0) | {part: 12.0, "timing_s/step": 20.0})
    [line] = account.describe()
    assert line.startswith(f"The largest cost was {PARTS[part]}, with 60% of the steps' time.")
    named = re.findall(r"[a-z]+(?:\.[a-z_]+)+", line)
    assert named and set(named) <= dict(leaves(dataclasses.asdict(config))).keys()
