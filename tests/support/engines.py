"""Starts engines and gives them a trainer's weights, with the calls that the pools make."""

import contextlib
import itertools

import torch

from tests.support.config import make_config
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.models.state import into_buckets, into_one_bucket, weights_of
from verl_lite.rollout.protocol import EngineSpec, Request, Sampling
from verl_lite.rollout.selection import create_engine

_SEEDS = itertools.count()


@contextlib.asynccontextmanager
async def running_engine(name, path, overrides=None, on_gpu=False, takes_images=False):
    config = make_config({"model.path": path} | (overrides or {}))
    spec = EngineSpec(config.model, config.rollout, 2048, on_gpu, "object_store", takes_images=takes_images)
    engine = create_engine(name, spec)
    try:
        await engine.start()
        await engine.init_weight_transfer({})
        await engine.resume(0)
        yield engine
    finally:
        await engine.close()


async def sync(engine, name, trainer, version, colocated=True, base=True):
    """Without `base` only the adapters are sent, as in each LoRA sync but the first."""
    weights = OutgoingWeights(trainer, checkpoint_names=name == "vllm")
    await engine.pause()
    if colocated:
        await engine.sleep()
        await engine.wake_up("weights")
    if base:
        await send(engine, weights.stream())
    if trainer.lora_scale:
        await engine.update_adapters(into_one_bucket(weights.adapters().items()))
    if colocated:
        await engine.wake_up("kv_cache")
    await engine.resume(version)


async def send(engine, tensors):
    await engine.start_weight_update()
    # Small buckets, so that a fused layer of vLLM arrives in several.
    for bucket in into_buckets(tensors, 20_000):
        await engine.update_weights(bucket)
    await engine.finish_weight_update()


@torch.no_grad()
def perturb(trainer):
    torch.manual_seed(next(_SEEDS))
    for tensor in weights_of(trainer.lm).values():
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        local.add_(0.03 * torch.randn_like(local))


def request(prompt, max_tokens=12, stop_ids=(), seed=0, **sampling):
    return Request(prompt, max_tokens, tuple(stop_ids), Sampling(**sampling), seed)
