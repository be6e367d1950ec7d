"""The training loop. GRPO, PPO, distillation or SFT, synchronous or not, colocated or split: this is the only one.

Groups are generated in the background all the time, as far ahead as rollout.max_staleness allows. A stage that the
run does not need, such as the critic under GRPO, does nothing. controller.py builds the arguments.
"""

from verl_lite.algo.method import Method
from verl_lite.cluster.pools.actor import ActorClient
from verl_lite.cluster.pools.critic import CriticClient
from verl_lite.cluster.pools.reference import ReferenceClient
from verl_lite.cluster.pools.weight_sync import WeightSync
from verl_lite.train.advantages import compute_advantages, credit_with_logprobs
from verl_lite.train.collector import Collector
from verl_lite.train.profiler import StepProfiler
from verl_lite.train.progress import TrainingProgress
from verl_lite.train.recorder import StepRecorder
from verl_lite.train.saver import Saver
from verl_lite.train.validation import Validator


async def train_steps(
    method: Method,
    source: Collector,
    reference: ReferenceClient,
    critic: CriticClient,
    actor: ActorClient,
    weight_sync: WeightSync,
    validator: Validator,
    saver: Saver,
    recorder: StepRecorder,
    profiler: StepProfiler,
    progress: TrainingProgress,
) -> None:
    """Train until the last step has been made and saved."""
    while progress.step < progress.total_steps:
        await profiler.begin_if_due(progress.step + 1)
        async with recorder.timing_the_wait():
            batch = await source.next_batch(progress.step)
        with recorder.timing("bookkeeping"):
            compute_advantages(batch, method)
            await recorder.log_episodes(batch)  # Do it now, since a node that is lost later takes its tokens with it.

        with recorder.timing("update_actor"):
            await weight_sync.begin_update(batch)
            await reference.add_logprobs(batch)
            await credit_with_logprobs(batch, method, actor)
            progress.begin_update()
            await critic.update(batch)
            await actor.update(batch)

        with progress.completing_step(batch):  # The update has happened, so it is counted whatever fails from here.
            await recorder.after_update(batch)
            with recorder.timing("update_weights"):
                await weight_sync.publish(progress.step)
            await recorder.after_weight_sync(batch)
            await validator.run_if_due(batch)

        del batch  # This frees its tokens in the object store.
        await saver.save_if_due(progress.step, progress.score)  # It is late, so a saved step always has its metrics.
        await profiler.end_if_due(progress.step)
    with recorder.timing("save_checkpoint"):
        await saver.finish()
