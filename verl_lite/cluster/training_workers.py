"""The actors that hold a shard of a model: trainer ranks and reference ranks."""

from collections.abc import Callable
from typing import Any

import ray
import torch

from verl_lite.cluster.weight_sync import Receivers, connect_sender
from verl_lite.config.schema import Config
from verl_lite.schedule.plan import Assignment
from verl_lite.training.group import Rendezvous, join_group
from verl_lite.training.model import ShardedModel
from verl_lite.training.rows import Row, rows_of
from verl_lite.training.trainer import Trainer


class _Rank:
    _model: ShardedModel

    def __init__(self) -> None:
        self._rendezvous: Rendezvous | None = None

    def open_rendezvous(self) -> tuple[str, int]:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.address

    def start(self, config: Config, on_gpu: bool, address: tuple[str, int], rank: int, size: int) -> None:
        device = torch.device("cuda:0" if on_gpu else "cpu")
        join_group(address, rank, size, device, config.trainer.stall_timeout_s, self._rendezvous)
        self._model = self._build(config, device)

    def offload(self) -> None:
        self._model.offload()

    def onload(self) -> None:
        self._model.onload()

    def _build(self, config: Config, device: torch.device) -> ShardedModel:
        return ShardedModel(config, device, trainable=False)


class ReferenceRank(_Rank):
    def score(self, payloads: list[Any], store: Any) -> list[Any]:
        """For each episode, the store's handle to its column of log-probs."""
        episodes = [rows_of(sequence) for sequence in ray.get(payloads)]
        logprobs = iter(self._model.logprobs([row for rows in episodes for row in rows]))
        return list(ray.get(store.put.remote([[next(logprobs) for _ in rows] for rows in episodes])))


class TrainerRank(_Rank):
    _model: Trainer
    _send: Callable[[], None]

    def update(self, mini_batches: list[list[Assignment]], version: int) -> dict[str, float]:
        return self._model.update([_fetch(assignments) for assignments in mini_batches], version)

    def connect(self, receivers: Receivers) -> None:
        self._receivers, self._send = receivers, connect_sender(self._model, receivers)

    def send_weights(self) -> set[int]:
        """Returns the replicas that missed a part."""
        self._receivers.missed.clear()
        self._send()
        torch.cuda.empty_cache()  # an engine on this GPU is about to wake its KV cache
        return self._receivers.missed

    def start_save(self, url: str) -> None:
        self._model.start_save(url)

    def has_saved(self) -> bool:
        return self._model.has_saved()

    def load(self, url: str) -> None:
        self._model.load(url)

    def _build(self, config: Config, device: torch.device) -> Trainer:
        return Trainer(config, device)


def _fetch(assignments: list[Assignment]) -> list[Row]:
    get: Any = ray.get
    sequences = get([assignment.episode.payload for assignment in assignments])
    return [
        row
        for item, sequence in zip(assignments, sequences, strict=True)
        for row in rows_of(
            sequence, item.advantage, item.weight, {n: get(c) for n, c in item.columns.items()}, item.scales
        )
    ]
