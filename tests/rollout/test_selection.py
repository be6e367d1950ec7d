import pytest

from tests.support.config import make_config
from verl_lite.core.errors import UsageError
from verl_lite.rollout.protocol import Sampling
from verl_lite.rollout.selection import choose_engine


@pytest.mark.parametrize(
    ("overrides", "on_gpu", "build", "engine"),
    [
        ({}, True, "gpu", "vllm"),
        ({}, False, "cpu", "torch"),
        ({"rollout.name": "vllm"}, False, "cpu", "vllm"),
        ({"rollout.speculative.method": "ngram"}, False, "cpu", "vllm"),
        ({}, True, None, "torch"),
        ({}, False, "gpu", "torch"),
        ({"rollout.top_p": 0.9}, True, "gpu", "vllm"),
        ({"rollout.top_p": 0.9}, False, "cpu", "torch"),
        ({"rollout.name": "torch"}, True, "gpu", "torch"),
    ],
)
def test_choice(overrides, on_gpu, build, engine):
    assert choose_engine(make_config(overrides).rollout, on_gpu, build)[0] == engine


@pytest.mark.parametrize(
    ("overrides", "build", "cause"),
    [
        ({"rollout.name": "vllm"}, None, "not installed"),
        ({"rollout.name": "vllm", "rollout.top_k": 20}, "cpu", "cannot record the candidates"),
        ({"rollout.tensor_model_parallel_size": 2}, None, "needs vLLM"),
    ],
)
def test_refusal(overrides, build, cause):
    with pytest.raises(UsageError, match=cause):
        choose_engine(make_config(overrides).rollout, False, build)


def test_replay_turns_itself_on_and_caps_top_p_but_not_in_validation():
    assert Sampling.for_training(make_config()) == Sampling(1.0, 1.0, 0, False)
    config = make_config({"rollout.top_p": 0.9, "rollout.val_kwargs.top_p": 0.8})
    assert Sampling.for_training(config) == Sampling(1.0, 0.9, 128, True)
    assert Sampling.for_validation(config) == Sampling(0.0, 0.8, 0, False)


@pytest.mark.parametrize(
    ("key", "value"),
    [("rollout.quantization", "fp8"), ("rollout.kv_offload_gib", 8), ("rollout.speculative.method", "mtp")],
)
def test_an_acceleration_is_refused_where_vllm_does_not_run(key, value):
    assert choose_engine(make_config({key: value}).rollout, True, "gpu") == ("vllm", None)
    for name, build in (("torch", "gpu"), ("auto", None), ("engine.py:Engine", "gpu")):
        with pytest.raises(UsageError, match=f"{key} needs vLLM"):
            choose_engine(make_config({key: value, "rollout.name": name}).rollout, True, build)


def test_the_kv_offload_is_refused_beside_routing_replay():
    config = make_config({"rollout.kv_offload_gib": 8, "rollout.enable_rollout_routing_replay": True})
    with pytest.raises(UsageError, match="forgets the routes of offloaded tokens"):
        choose_engine(config.rollout, True, "gpu")
