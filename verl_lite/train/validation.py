"""Validation during training: when it is due, and how each batch source measures it."""

from verl_lite.agent.batch_sources import batch_source_of
from verl_lite.cluster.pools.actor import ActorClient
from verl_lite.cluster.train_batch import TrainBatch
from verl_lite.config.schema import Config
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.batch_metrics import Metrics, unscored_metrics, validation_metrics
from verl_lite.metrics.harness_gap import harness_gap_metrics
from verl_lite.preflight.run import Run
from verl_lite.train.collector import Collector
from verl_lite.train.recorder import StepRecorder


class Validator:
    """Measures the policy on the validation tasks every trainer.test_freq steps."""

    def __init__(self, run: Run, collector: Collector, actor: ActorClient, recorder: StepRecorder) -> None:
        self._run = run
        self._collector = collector
        self._actor = actor
        self._recorder = recorder

    async def run_if_due(self, batch: TrainBatch) -> None:
        """Add the validation metrics to those of the batch's step, if that step has a validation."""
        if self._run.validates_at(batch.step):
            with self._recorder.timing("testing"):
                batch.metrics |= await self.measure(batch.step)

    async def measure(self, step: int) -> Metrics:
        """Return the metrics of the present weights, which are those of `step`, on every validation task."""
        raise NotImplementedError


class ScoreValidator(Validator):
    """Plays each validation task with the engines, and reports the scores."""

    async def measure(self, step: int) -> Metrics:
        samples = await self._collector.validate()
        await self._recorder.log_validation(step, samples)
        metrics = validation_metrics(samples)
        held_out = [sample.draw.task_index for sample in samples if self._had_held_out_harness(sample)]
        if held_out:
            under_trained_harnesses = await self._collector.validate_under_trained_harnesses(held_out)
            metrics |= harness_gap_metrics(samples, under_trained_harnesses)
        return metrics

    def _had_held_out_harness(self, sample: Sample) -> bool:
        source = self._run.config.source_spec(sample.draw.source)
        held_out = self._run.held_out_harnesses[source.name]
        return any(episode.activity.harness in held_out for episode in sample.episodes if episode.activity)


class LikelihoodValidator(Validator):
    """Reports how likely the trainer finds the validation transcripts, as a mean log-prob for each source."""

    async def measure(self, step: int) -> Metrics:
        samples = await self._collector.validate()
        mean_logprobs = await self._actor.mean_logprobs(samples)
        metrics = {f"val-core/{source}/logprob/mean": logprob for source, logprob in mean_logprobs.items()}
        return metrics | unscored_metrics(samples)


def validator_class_for(config: Config) -> type[Validator]:
    """Return the validator that suits the run's batch source. The sources of a mix all agree on that."""
    batch_source = batch_source_of(config.top_level_spec)
    return LikelihoodValidator if batch_source.validates_in_trainer else ScoreValidator
