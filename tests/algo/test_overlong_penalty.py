from dataclasses import replace

import pytest

from tests.support.config import make_config
from tests.support.episodes import episode
from verl_lite.algo.method import Method
from verl_lite.core.trajectory import Draw, Grade, Sample, Verdict
from verl_lite.schedule.credit import group_advantages

METHOD = Method(make_config({"data.max_response_length": 100, "algorithm.overlong_penalty.buffer_tokens": 20}))


def rewards_of(*episodes):
    return group_advantages(Sample(Draw(0, 0, "default"), episodes), METHOD).rewards


def test_it_rises_over_the_buffer_and_no_further():
    lengths = [10, 80, 85, 100, 400]  # An episode of several contexts can be longer than one may be.
    assert rewards_of(*(episode(1.0, length) for length in lengths)) == [1, 1, 0.75, 0, 0]


@pytest.mark.parametrize(
    "forfeit",
    [{"grade": Grade(hack="read the answer")}, {"ending": "early_stop"}, {"verdict": Verdict.failed_attempt("x")}],
)
def test_a_short_forfeit_does_no_better_than_a_long_honest_failure(forfeit):
    assert rewards_of(replace(episode(1.0, 5), **forfeit), episode(0.0, 100), episode(0.0, 5)) == [-1, -1, 0]
