"""The tasks, the reward and the validation of a benchmark, in the form that TRL's GRPOTrainer takes."""

import inspect
import json
import time
from collections import deque
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import TrainerCallback

from verl_lite.chat.template import ChatTemplate
from verl_lite.core.plugins import load_plugin
from verl_lite.core.task import Task
from verl_lite.data.dataset import TaskReader
from verl_lite.models.loading import CausalLM, load_model
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.rollout.protocol import Request, Sampling
from verl_lite.rollout.torch_engine.batcher import Batcher, BatchLimits, DecodeJob


class TrlWorkload(TrainerCallback):
    """Gives TRL our tasks and our reward function, and logs each of its steps as verl_lite would."""

    def __init__(self, overrides: list[str]) -> None:
        config = training_config(compose(overrides))
        self.config = config
        self.set_up_s = 0.0  # how long it took to make this object, with the imports
        self._chat = ChatTemplate(config.model, {})
        self._function = load_plugin(config.reward.fn, "reward.fn")
        self._metrics = Path(config.trainer.run_dir, "metrics.jsonl")
        self._lengths: list[int] = []
        self.tasks = TaskReader(config.data, needs_answer=False).load(
            lambda task: self._chat.render(task.prompt), config.trainer.seed
        )

    def reward(self, completions: list, completion_ids: list, task: list[int], **_: object) -> list[float]:
        self._lengths = [len(ids) for ids in completion_ids]
        return [
            self._score(reply[0]["content"], self.tasks.train[i]) for reply, i in zip(completions, task, strict=True)
        ]

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._since = time.monotonic()

    def on_step_end(self, args: object, state: object, control: object, model: CausalLM, **_: object) -> None:
        step = state.global_step
        line = {"step": step, "timing_s/step": time.monotonic() - self._since, "set_up_s": self.set_up_s}
        line["response_length/mean"] = fmean(self._lengths)
        if self.tasks.validation and step % self.config.trainer.test_freq == 0:
            line[f"val-core/{self.config.data.default_source}/acc/mean@1"] = self._accuracy(model)
        with self._metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self._since = time.monotonic()

    def _accuracy(self, trained: CausalLM) -> float:
        """Return the greedy accuracy on the validation tasks, from the same engine that validates our side."""
        model = load_model(self.config.model, torch.float32)
        model.load_state_dict(trained.state_dict())
        limit = self.config.data.max_response_length
        stops = self._chat.stop_ids
        prompts = (np.array(self._chat.render(task.prompt), np.int32) for task in self.tasks.validation)
        jobs = [DecodeJob(Request(prompt, limit, stops, Sampling(temperature=0), seed=0)) for prompt in prompts]
        batcher = Batcher(model, BatchLimits(sequences=256, kv_tokens=10**6, prefill_tokens=10**6))
        waiting = deque(jobs)
        while waiting or batcher.running:
            batcher.step(batcher.admit(waiting), set())
        replies = (self._chat.decode(job.completion(0).token_ids.tolist()) for job in jobs)
        return fmean(map(self._score, replies, self.tasks.validation))

    def _score(self, reply: str, task: Task) -> float:
        known = {"solution_str": reply, "answer_str": reply, "ground_truth": task.answer}
        return self._function(**{name: known[name] for name in inspect.signature(self._function).parameters})
