"""Plants out-of-memory errors in a model, and records what an update then gives."""

import numpy as np
import torch
import torch.distributed as dist

from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.ranks import whole
from tests.support.trainers import weights
from verl_lite.core.trajectory import Segment
from verl_lite.learner.rows import rows_of
from verl_lite.models.layers import layers_of


def rows_for(model, seed=0, count=4, length=10):
    """Rows of `length` input tokens with no shared prefix. Ranks that split a sequence get the same."""
    rng = np.random.default_rng([seed, dist.get_rank() // model.context_parallel_size])
    rows = []
    for number in range(count):
        prompt = np.array([number + 1, *random_ids(rng, 3)], np.int32)
        reply = turn(random_ids(rng, length - 3), [-6.0] * (length - 3))
        rows += rows_of(sequence_of(Segment(prompt), reply), rng.normal(), 1 / (count * length))
    return rows


def run_out(model, phase, micro_batches, rank=0):
    """Make `rank` run out in the middle of these micro-batches, counted from 1 over all passes from now on.

    The phase is "forward", "backward", or "last", which is after the last collective of a forward pass.
    """
    begun = []

    def fail(*_):
        if len(begun) in micro_batches and dist.get_rank() == rank:
            raise torch.OutOfMemoryError("planted")

    def fail_in_backward(_, inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    model.policy.register_forward_pre_hook(lambda *_: begun.append(None))
    first, *_, last = layers_of(model.lm)
    if phase == "forward":
        last.mlp.register_forward_pre_hook(fail)
    elif phase == "backward":  # by then the last layer's gradient is reduced, and a part of the first's is there
        first.post_attention_layernorm.register_forward_hook(fail_in_backward)
    else:
        model.policy.register_forward_hook(fail)


def recorded_update(learner, mini_batches):
    """Return the result of an update, the gradient of each step before clipping, and the weights after it."""
    gradients = []
    step = learner._step

    def record_and_step():
        gradients.append({name: whole(parameter.grad) for name, parameter in learner.trained.items()})
        return step()

    learner._step = record_and_step
    result = learner.update(mini_batches, 0)
    del learner._step
    return result, gradients, weights(learner)
