"""Trains a real vision-language model for one step, on an episode with an image in a tool's result.

    python -m scripts.experiments.real_vision [MODEL]

The call is forced, with its real log-probs, and the answer is sampled. It prints the largest sampler-trainer gap.
"""

import asyncio
import sys

import numpy as np
import PIL.Image
import PIL.ImageDraw


def look() -> PIL.Image.Image:
    """Shows the banner."""
    picture = PIL.Image.new("RGB", (800, 200), "white")
    PIL.ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), fill="red")
    return picture


async def main(path: str) -> None:
    from tests.support.agents import call, stage
    from tests.support.engines import running_engine, sync
    from tests.support.trainers import trainer_for
    from verl_lite.agent.token_model import GenerationSpec, TokenModel
    from verl_lite.core.task import Task
    from verl_lite.learner.rows import rows_of
    from verl_lite.rollout.protocol import Sampling
    from verl_lite.rollout.torch_engine import batcher
    from verl_lite.rollout.torch_engine.sampling import Choice

    task = Task([{"role": "user", "content": "What colour is the circle on the banner?"}], "red", "default", {})
    forced: list[int] = []
    sample = batcher.sample

    def choose(logits, samplings, uniforms):
        if not forced:
            return sample(logits, samplings, uniforms)
        token = forced.pop(0)
        return [Choice(token, (logits[0] / samplings[0].temperature).log_softmax(-1)[token].item(), None)]

    batcher.sample = choose
    settings = {"agent.tools": [f"{__file__}:look"], "agent.max_turns": 2, "agent.max_turn_tokens": 40}
    async with stage(path, settings) as running, running_engine("torch", path) as engine:

        async def play(temperature: float):
            forced[:] = running.chat.encode(f" {call('look')}<end_of_utterance>")
            model = TokenModel(GenerationSpec(running.chat, engine.generate, Sampling(temperature), 2000, 4000), 0)
            [(sequence, _)] = await running.runner.run_group(
                task, running.agent_spec.training_harnesses[0], [model], training=True
            )
            [row] = rows_of(sequence, 1.0, 1 / sequence.response_length)
            [span] = row.images
            print(f"T={temperature}: {len(row.token_ids)} tokens, {span.end - span.start} of them the image's,")
            print(f"  {len(row.positions)} trained; the answer is {sequence.response!r}", flush=True)
            return row

        for temperature in (0.5, 1.5, 1.0):
            row = await play(temperature)
            trainer = trainer_for(path, {"rollout.temperature": temperature, "actor.optim.lr": 1e-6})
            if temperature != 1:
                print(f"  gap {np.abs(trainer.logprobs([row])[0] - row.sampled.logprobs).max():.1e}", flush=True)
                del trainer
        metrics = trainer.update([[row]], 0)
        print(f"  gap {metrics['train_infer_diff/max_abs']:.1e}, step with grad norm {metrics['actor/grad_norm']:.3g}")
        await sync(engine, "torch", trainer, 1)
        row = await play(1.0)
        print(f"  after the step and a sync: gap {np.abs(trainer.logprobs([row])[0] - row.sampled.logprobs).max():.1e}")


if __name__ == "__main__":
    from tests.support.ranks import lone_rank

    with lone_rank():
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"))
