"""The checks of speculative decoding, the KV offload and FP8. Each applies if the doctor is given its key."""

from typing import Any

import numpy as np

from verl_lite.doctor.bench import Bench
from verl_lite.doctor.catalog import REPORT_IT
from verl_lite.doctor.outcome import Outcome, failed, not_applicable, passed
from verl_lite.doctor.tiny_job import VOCABULARY_SIZE
from verl_lite.doctor.trial import Trial
from verl_lite.doctor.workers import sync_over_nan

_TURN_TOKENS = 512  # of a prompt, and of its reply
_OTHER_PROMPTS = 16
# The device's cache holds at most half of what the other prompts need, and the host's holds them all.
SMALL_CACHE: dict[str, Any] = {
    "rollout.engine_kwargs.kv_cache_memory_bytes": 4 * 2**20,
    "data.max_response_length": 3 * _TURN_TOKENS,
}
_HOST_GIB = 0.0625
_LEAST_ACCEPTANCE = 0.05  # of a draft model. Chance alone gives 1 in 320.
_LARGEST_BLOCK = 128  # tokens. vLLM caches whole blocks only.
# The tiny model's random weights magnify rounding, and an update moves its log-probs by more than twice this.
_FP8_MEAN_GAP = 0.3


def check_speculation(bench: Bench) -> Outcome:
    """Check that drafts are accepted, and that the log-probs are the policy's, also once it differs from the draft."""
    method = bench.config.rollout.speculative.method
    if not method:
        return not_applicable("rollout.speculative.method is not set.")
    if method == "mtp":
        return not_applicable("The tiny model has no MTP head. draft_model tries the same sampler.")
    settings: dict[str, Any] = {"rollout.speculative.method": method, "data.max_response_length": 3 * _TURN_TOKENS}
    if method == "draft_model":  # The draft is the policy before its updates.
        settings["rollout.speculative.draft_path"] = bench.job({})["model.path"]
    return bench.loop.run(_speculate(bench.trial("colocated", settings), method))


def check_kv_offload(bench: Bench) -> Outcome:
    """Check that a waiting episode's KV cache comes back from CPU memory, and is dropped when the weights change."""
    if not bench.config.rollout.kv_offload_gib:
        return not_applicable("rollout.kv_offload_gib is 0.")
    trial = bench.trial("colocated", SMALL_CACHE | {"rollout.kv_offload_gib": _HOST_GIB})
    return bench.loop.run(resume_an_episode(trial))


def check_fp8(bench: Bench) -> Outcome:
    """Check that an engine in FP8 follows the trainer's weights."""
    if not bench.config.rollout.quantization:
        return not_applicable("rollout.quantization is not set.")
    return bench.loop.run(_follow_in_fp8(bench.trial("colocated", {"rollout.quantization": "fp8"})))


async def _speculate(trial: Trial, method: str) -> Outcome:
    # A greedy reply is what an intact draft model predicts, and now and then repeats itself for an n-gram draft.
    await trial.publish()
    await trial.reply_to(np.arange(VOCABULARY_SIZE, dtype=np.int32), _TURN_TOKENS)
    counts = await trial.pools.rollout.take_counts()
    drafts = f"{counts['accepted_tokens']} of {counts['drafted_tokens']} drafts were accepted."
    if method == "draft_model" and counts["accepted_tokens"] <= _LEAST_ACCEPTANCE * counts["drafted_tokens"]:
        return failed(f"Only {drafts} The draft model may have lost its weights in a sleep.", REPORT_IT)
    if not counts["accepted_tokens"]:
        return failed(drafts, REPORT_IT)
    batch = await trial.sample()
    await trial.begin_update(batch)
    await trial.update(batch)
    outcome = await sync_over_nan(trial)
    return outcome if outcome.status == "FAIL" else passed(f"{drafts} {outcome.message}")


async def resume_an_episode(trial: Trial) -> Outcome:
    """Play a turn, let other prompts fill the device's cache, and count what the next turn has to read again."""
    await trial.publish()
    rng = np.random.default_rng(0)
    prompt, *other_prompts = rng.integers(VOCABULARY_SIZE, size=(1 + _OTHER_PROMPTS, _TURN_TOKENS), dtype=np.int32)
    history = np.concatenate([prompt, await trial.reply_to(prompt, _TURN_TOKENS)])
    for other in other_prompts:
        await trial.reply_to(other, 1)

    async def cached_tokens_of_next_turn() -> int:
        await trial.pools.rollout.take_counts()
        await trial.reply_to(history, 1)
        return (await trial.pools.rollout.take_counts())["cached_tokens"]

    cached = await cached_tokens_of_next_turn()
    if cached < len(history) - _LARGEST_BLOCK:
        return failed(f"An episode that went on found only {cached} of its {len(history)} tokens cached.", REPORT_IT)
    await trial.publish()
    if await cached_tokens_of_next_turn():
        return failed("The KV cache outlived a weight sync, so episodes would mix old and new weights.", REPORT_IT)
    return passed(f"An episode that went on found {cached} of its {len(history)} tokens cached, and none after a sync.")


async def _follow_in_fp8(trial: Trial) -> Outcome:
    for _ in range(2):  # In the second round, the weights differ from those in the model's files.
        await trial.publish()
        batch = await trial.sample()
        await trial.begin_update(batch)
        gap = await trial.update(batch)
        if not gap.mean <= _FP8_MEAN_GAP:
            return failed(f"In FP8, the engine's {gap}.", "Leave rollout.quantization unset.")
    return passed(f"In FP8 and after an update, {gap}. Watch train_infer_diff/mean_abs on your own model.")
