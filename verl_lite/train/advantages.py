"""The stages of the loop that turn scored groups into mini-batches. schedule/plan.py does the arithmetic."""

from statistics import fmean

from verl_lite.algo.method import Method
from verl_lite.cluster.pools.actor import ActorClient
from verl_lite.cluster.train_batch import TrainBatch, flatten
from verl_lite.schedule.plan import assign_advantages, plan_step, with_gradient


def compute_advantages(batch: TrainBatch, method: Method) -> None:
    """Give each episode its advantage and its weight in the loss, and cut the batch into mini-batches.

    Episodes that would add nothing to the gradient are left out of the mini-batches. A critic or a teacher adds the
    advantages of single tokens later.
    """
    batch.plan = plan_step(batch.groups.samples, method)
    batch.mini_batches = [with_gradient(mini_batch, method) for mini_batch in batch.plan]
    batch.metrics["actor/skipped_episodes"] = len(flatten(batch.plan)) - len(batch.items)


async def credit_with_logprobs(batch: TrainBatch, method: Method, actor: ActorClient) -> None:
    """Charge the rewards for their KL to the reference, and run an estimator for tokens that has no critic."""
    coefficient = method.config.algorithm.kl_reward_coef
    if coefficient:
        if not method.needs_reference_model:
            await actor.add_base_logprobs(batch)
        items = flatten(batch.plan)
        for item in items:
            item.kl_cost = coefficient * item.reference_kl
        assign_advantages(batch.groups.samples, items, method)
        trained = [item for item in items if item.episode.trained_length]
        kl_a_token = [item.reference_kl / item.episode.trained_length for item in trained]
        batch.metrics["actor/reward_kl_penalty"] = fmean(kl_a_token)
    if method.estimator.credits_tokens and not method.needs_critic:
        await actor.credit_tokens(batch)
