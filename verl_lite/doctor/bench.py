"""The state that the checks share.

The imports wait until they are needed, so that the check of the sandbox runs even where torch or Ray is broken.
"""

import asyncio
import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_lite.config.schema import Config

if TYPE_CHECKING:
    from verl_lite.doctor.trial import Trial
    from verl_lite.rollout.protocol import EngineName


class Bench:
    """Holds the user's settings and the things that are slow to start: Ray, the tiny job and its workers."""

    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self.deadline_s = 0.0  # of the check that is running
        self.loop = asyncio.Runner()
        self._ray = contextlib.ExitStack()
        self._trial: Trial | None = None

    @functools.cached_property
    def gpus(self) -> int:
        """The number of GPUs to check."""
        import torch

        if self.config.trainer.n_gpus_per_node is not None:
            return self.config.trainer.n_gpus_per_node
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    @property
    def patience_s(self) -> float:
        """How long a pool waits. It gives up before the supervisor does, as its message names the worker that hangs."""
        return 0.8 * self.deadline_s

    @property
    def engine(self) -> "EngineName":
        """The engine that training would choose on this machine."""
        from verl_lite.rollout.selection import choose_engine, installed_vllm_build

        engine, _ = choose_engine(self.config.rollout, self.gpus > 0, installed_vllm_build())
        return engine

    def job(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of the tiny job for this machine."""
        from verl_lite.doctor.tiny_job import tiny_job

        machine_keys = {
            "rollout.name": self.config.rollout.name,
            "trainer.n_gpus_per_node": self.gpus,
            "trainer.stall_timeout_s": self.patience_s,
        }
        return tiny_job(self.folder / "job") | machine_keys | changes

    def start_ray(self) -> None:
        """Start the private Ray that `train` would, unless it is running."""
        from verl_lite.cluster.runtime import ray_session

        self._ray.enter_context(ray_session())

    def trial(self, placement: str, settings: dict[str, Any] | None = None) -> "Trial":
        """Return running workers with this placement and these keys. Any others are stopped, to free the GPUs."""
        from verl_lite.doctor.trial import Trial

        settings = settings or {}
        if self._trial is None or (self._trial.placement, self._trial.settings) != (placement, settings):
            self.stop_trial()
            self.start_ray()
            self._trial = Trial(self, placement, settings)
            self.loop.run(self._trial.start())
        return self._trial

    def stop_trial(self) -> None:
        if self._trial is not None:
            self.loop.run(self._trial.close())
            self._trial = None

    def close(self) -> None:
        with self._ray, self.loop:
            self.stop_trial()
