import numpy as np
import pytest

from tests.support.config import make_config
from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.ranks import CPU
from verl_lite.core.trajectory import Segment
from verl_lite.learner.microbatch import Cutter
from verl_lite.learner.rows import rows_of
from verl_lite.learner.trainer import Trainer


def groups(count, size, prompt, response, seed=0):
    """No two prompts, and no two responses of a group, start with the same token."""
    rng, rows = np.random.default_rng(seed), []
    for group in range(count):
        shared = Segment(np.insert(random_ids(rng, prompt - 1), 0, group))
        for member in range(size):
            rows += rows_of(sequence_of(shared, turn(np.insert(random_ids(rng, response - 1), 0, member))))
    return rows


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("budget", [1, 50, 130, 10**6])
def test_each_row_is_in_one_micro_batch_within_the_budget(packed, budget):
    rows = groups(3, 4, 20, 9) + groups(2, 3, 7, 30, seed=1)
    batches = Cutter(packed).cut(rows, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    for batch in batches:
        inputs = [rows[index].inputs for index in batch]
        distinct = len({row[: n + 1].tobytes() for row in inputs for n in range(len(row))})
        assert len(batch) == 1 or (distinct if packed else len(batch) * max(map(len, inputs))) <= budget


def test_cuts_fall_between_groups():
    assert [sorted(batch) for batch in Cutter(packed=True).cut(groups(3, 4, 40, 11), 150)] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10, 11],
    ]


def test_a_prompt_is_computed_once_and_the_head_only_where_it_is_trained(model_path, one_rank):
    trainer = Trainer(make_config({"model.path": model_path("dense"), "actor.logits_chunk_mb": 0.01}), CPU)
    layer, head = [], []
    trainer.lm.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: layer.append(x[0].shape[:-1].numel()))
    trainer.lm.lm_head.register_forward_hook(lambda _, x, __: head.append(x[0].shape[:-1].numel()))
    trainer.logprobs(groups(2, 4, 40, 11))
    assert layer == [2 * (40 + 4 * 10)]
    assert sum(head) <= 2 * 4 * 11 and max(head) * 384 * 4 <= 0.01 * 2**20
