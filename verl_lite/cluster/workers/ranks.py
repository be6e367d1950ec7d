"""The workers that hold a shard of a model: trainer ranks, critic ranks and reference ranks.

They receive the metadata of episodes, and fetch the tokens from the object store themselves.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ray
import torch

from verl_lite.cluster.handle import WorkerHandle
from verl_lite.cluster.workers.store import PayloadRef, PayloadStore, fetch
from verl_lite.cluster.workers.weight_sender import Receivers, connect_sender
from verl_lite.config.schema import Config, KlEstimator
from verl_lite.core.trajectory import Floats
from verl_lite.learner.critic import Critic
from verl_lite.learner.flops import peak_flops
from verl_lite.learner.group import Rendezvous, join_group
from verl_lite.learner.learner import Learner
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.peak_memory import take_peak_memory
from verl_lite.learner.rows import Row, rows_of
from verl_lite.learner.token_credit import ScoredEpisode, advantages_without_critic, token_kl
from verl_lite.learner.trainer import Trainer
from verl_lite.schedule.plan import BatchItem
from verl_lite.storage.checksums import StoredFile, verify_files
from verl_lite.storage.run_folder import RunFolder

RowScorer = Callable[[list[Row]], list[Floats]]  # It returns the log-probs of each row.
_RESCORED_ROWS = 4  # by each rank, after the first update


class StoredColumn(NamedTuple):
    """A value for each trained token of one episode, left in the object store, and one number for the controller."""

    reference: PayloadRef  # to a list with an array for each of the episode's rows
    summary: float


class ProcessGroupMember:
    """A worker that forms a torch process group with the others of its pool."""

    def __init__(self) -> None:
        self._rendezvous: Rendezvous | None = None

    def open_rendezvous(self) -> tuple[str, int]:
        """Open the port at which the ranks meet, and return its address. Only rank 0 is asked to."""
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.address

    def _join_group(
        self, address: tuple[str, int], rank: int, size: int, *, on_gpu: bool, timeout_s: float
    ) -> torch.device:
        """Join the group, and return this rank's device. A worker sees only its own GPU."""
        device = torch.device("cuda:0" if on_gpu else "cpu")
        join_group(address, rank, size, device, timeout_s, self._rendezvous)
        return device


class ModelRank(ProcessGroupMember):
    """What trainer, critic and reference ranks have in common."""

    def start(self, config: Config, on_gpu: bool, address: tuple[str, int], rank: int, size: int) -> None:
        """Join the pool's process group, and build this rank's shard of the model."""
        self._device = self._join_group(address, rank, size, on_gpu=on_gpu, timeout_s=config.trainer.stall_timeout_s)
        self._build(config)

    def take_peak_memory(self) -> int:
        """Return the most bytes that this rank's tensors took on its GPU since the last call, or 0 on a CPU."""
        return take_peak_memory(self._device)

    def free_gpu_bytes(self) -> int:
        """Return the free memory of this rank's GPU as the NVIDIA driver counts it, so over all processes."""
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes

    def _build(self, config: Config) -> None:
        raise NotImplementedError


class ReferenceRank(ModelRank):
    """Holds a shard of each frozen model, by name: the reference and the teachers."""

    def add(self, name: str, config: Config, init_url: str | None) -> None:
        """Load the model of `config`, with the weights at `init_url` if that is given."""
        self._models[name] = ShardedModel(config, self._device, trainable=False)
        if init_url:
            self._models[name].start_from(init_url)

    def offload(self, name: str) -> None:
        self._models[name].offload()

    def onload(self, name: str) -> None:
        self._models[name].onload()

    def score(
        self, name: str, items: list[BatchItem], store: WorkerHandle[PayloadStore], estimator: KlEstimator
    ) -> list[StoredColumn]:
        """Return the model's log-probs of each episode. The summary is the KL to the model, summed over the tokens."""
        return _store_logprobs(self._models[name].logprobs, items, store, estimator)

    def _build(self, config: Config) -> None:
        self._models: dict[str, ShardedModel] = {}


class LearningRank(ModelRank):
    """A rank whose model is trained, and so has checkpoints."""

    _model: Learner

    def offload(self) -> None:
        self._model.offload()

    def onload(self) -> None:
        self._model.onload()

    def start_save(self, url: str) -> None:
        """Copy this rank's state, and begin to write the copy in the background."""
        self._model.start_save(url)

    def has_saved(self) -> bool:
        return self._model.has_saved()

    def saved_checksums(self) -> dict[str, str]:
        return self._model.saved_checksums()

    def verify(self, files: list[StoredFile]) -> None:
        """Raise if one of a checkpoint's files does not match its checksum."""
        verify_files(files)

    def load(self, url: str) -> None:
        """Resume from this run's own checkpoint."""
        self._model.load(url)

    def start_from(self, url: str) -> None:
        """Start from the actor of another run's checkpoint, for trainer.init_from."""
        raise NotImplementedError


class CriticRank(LearningRank):
    """Holds a shard of the value model and of its optimizer."""

    _model: Critic

    def start_from(self, url: str) -> None:
        self._model.start_from(url)

    def update(
        self, mini_batches: list[list[BatchItem]], version: int, store: WorkerHandle[PayloadStore]
    ) -> tuple[list[StoredColumn], dict[str, float]]:
        """Train the critic. Return each episode's advantages, with their mean as the summary, and the metrics."""
        columns, metrics = self._model.update([_scored_episodes(mini_batch) for mini_batch in mini_batches], version)
        return _store_advantages(store, columns), metrics

    def _build(self, config: Config) -> None:
        self._model = Critic(config, self._device)


class TrainerRank(LearningRank):
    """Holds a shard of the policy, which verl calls the actor, and of its optimizer."""

    _model: Trainer
    _send: Callable[[], None]
    _peak_flops = 0.0

    def start_from(self, url: str) -> None:
        self._model.load(url, resumes=False)

    def update(self, mini_batches: list[list[BatchItem]], version: int) -> dict[str, float]:
        """Take one optimizer step for each mini-batch, and return the metrics over all ranks."""
        started_at = time.monotonic()
        rows = [_flatten_rows(_fetch_rows(mini_batch)) for mini_batch in mini_batches]
        metrics = self._model.update(rows, version)
        device_seconds = (time.monotonic() - started_at) * torch.distributed.get_world_size()
        self._peak_flops = max(self._peak_flops, peak_flops(self._device))  # A timed peak is low on busy cores.
        metrics |= self._measure_first_update(_flatten_rows(rows), version)
        return metrics | {"perf/mfu/actor": metrics["perf/update_flops"] / (device_seconds * self._peak_flops)}

    def _measure_first_update(self, rows: list[Row], version: int) -> dict[str, float]:
        """Score a few rows again. If this update has wrecked the policy, no later batch may come to show it."""
        method = self._model.method
        if version != method.config.trainer.critic_warmup or not method.needs_engines:
            return {}
        kl = self._model.kl_from_sampler(rows[:_RESCORED_ROWS])
        return {} if kl is None else {"actor/first_update_kl": kl}

    def store_recorded_tokens(self, store: WorkerHandle[PayloadStore]) -> PayloadRef:
        """Return a reference to the columns that the last update kept of each episode, by its record number."""
        [reference] = store.submit(PayloadStore.put, [self._model.recorded_tokens]).get()
        return reference

    def score_with_base(
        self, items: list[BatchItem], store: WorkerHandle[PayloadStore], estimator: KlEstimator
    ) -> list[StoredColumn]:
        """Return what ReferenceRank.score does, for the model under the LoRA adapters."""
        return _store_logprobs(self._model.base_logprobs, items, store, estimator)

    def credit_tokens(self, items: list[BatchItem], store: WorkerHandle[PayloadStore]) -> list[StoredColumn]:
        """Return each episode's advantages from an estimator for tokens, with their mean as the summary."""
        return _store_advantages(store, advantages_without_critic(_scored_episodes(items), self._model.method))

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def save_profile(self, folder: RunFolder, name: str) -> None:
        """Stop the profiler, and write its trace to the run folder, which may be on an object store."""
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, Path(name).name)
            self._profiler.export_chrome_trace(str(path))
            folder.write(name, path.read_bytes())
        del self._profiler

    def score(self, items: list[BatchItem]) -> list[float]:
        """Return the policy's log-prob of each episode, summed over its trained tokens."""
        columns = _by_episode(self._model.logprobs, _fetch_rows(items))
        return [float(np.concatenate(column).sum()) for column in columns]

    def connect(self, receivers: Receivers) -> None:
        """Set up the transport to the replicas."""
        self._receivers = receivers
        self._send = connect_sender(self._model, receivers)

    def send_weights(self) -> set[int]:
        """Send the weights to the replicas, and return the indices of those that died meanwhile."""
        self._receivers.dead_replicas.clear()
        self._send()
        torch.cuda.empty_cache()  # An engine on this GPU is about to wake its KV cache.
        return self._receivers.dead_replicas

    def _build(self, config: Config) -> None:
        self._model = Trainer(config, self._device)


def _fetch_rows(items: list[BatchItem]) -> list[list[Row]]:
    """Return the rows of each episode, with the columns that other models have added to it."""
    sequences = fetch([item.episode.payload for item in items])
    episodes = []
    for item, sequence in zip(items, sequences, strict=True):
        columns = {name: fetch([reference])[0] for name, reference in item.columns.items()}
        advantage = item.turn_advantages or item.advantage
        rows = rows_of(sequence, advantage, item.weight, columns, item.scales)
        if item.record_number is not None:
            rows = [replace(row, record_key=(item.record_number, place)) for place, row in enumerate(rows)]
        episodes.append(rows)
    return episodes


def _flatten_rows(episodes: list[list[Row]]) -> list[Row]:
    return [row for rows in episodes for row in rows]


def _scored_episodes(items: list[BatchItem]) -> list[ScoredEpisode]:
    pairs = zip(items, _fetch_rows(items), strict=True)
    return [ScoredEpisode(rows, item.reward + item.kl_cost, item.greedy_reward) for item, rows in pairs]


def _by_episode(logprobs_of: RowScorer, episodes: list[list[Row]]) -> list[list[Floats]]:
    """Return an array of log-probs for each row of each episode."""
    logprobs = iter(logprobs_of(_flatten_rows(episodes)))
    return [[next(logprobs) for _ in rows] for rows in episodes]


def _store_logprobs(
    logprobs_of: RowScorer, items: list[BatchItem], store: WorkerHandle[PayloadStore], estimator: KlEstimator
) -> list[StoredColumn]:
    episodes = _fetch_rows(items)
    columns = _by_episode(logprobs_of, episodes)
    kl_sums = []
    for rows, column in zip(episodes, columns, strict=True):
        of_rows = [token_kl(row, logprobs, estimator) for row, logprobs in zip(rows, column, strict=True)]
        kl_sums.append(float(np.concatenate(of_rows, dtype=np.float64).sum()))
    return _store_columns(store, columns, kl_sums)


def _store_advantages(store: WorkerHandle[PayloadStore], columns: list[list[Floats]]) -> list[StoredColumn]:
    return _store_columns(store, columns, [float(np.concatenate(column).mean()) for column in columns])


def _store_columns(
    store: WorkerHandle[PayloadStore], columns: list[list[Floats]], summaries: list[float]
) -> list[StoredColumn]:
    references = store.submit(PayloadStore.put, columns).get()
    return [StoredColumn(reference, summary) for reference, summary in zip(references, summaries, strict=True)]
