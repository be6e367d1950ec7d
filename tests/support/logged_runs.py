"""Run folders with no training behind them, written by the code that writes a real one."""

import json
from dataclasses import replace

import numpy as np

from tests.support.agents import TASK
from verl_lite.algo.method import Method
from verl_lite.core.trajectory import (
    Activity,
    Context,
    Conversation,
    Draw,
    Episode,
    Grade,
    Sample,
    Sampled,
    Segment,
    Sequence,
    Verdict,
)
from verl_lite.metrics.batch_metrics import validation_metrics
from verl_lite.metrics.episode_log import choose_logs, episode_line, validation_episodes
from verl_lite.schedule.plan import plan_step
from verl_lite.schedule.scheduler import Batch
from verl_lite.storage.run_folder import VALIDATION, RunFolder

TASKS = [TASK, *(replace(TASK, answer=f"answer {number}") for number in range(9))]


def turn(*versions, flags=(), penalty=None):
    """Return a sampled turn with a token for each of `versions`."""
    sampled = Sampled(np.zeros(len(versions), np.float32), np.array(versions, np.int32))
    return Segment(np.zeros(len(versions), np.int32), sampled, frozenset(flags), penalty)


def played(score, *turns, text="Done", question="What is 12 + 3?", **grade):
    """An episode in which each turn but the last calls a tool. `text` is all that the model and the tool write."""
    messages, segments, replies = [{"role": "user", "content": question}], [], []
    turns = turns or (turn(0, 0, 0),)
    for request, segment in enumerate(turns):
        segments += [Segment(np.zeros(5, np.int32)), replace(segment, request=request)]
        replies.append((request, len(messages)))
        messages.append({"role": "assistant", "content": text})
        if request < len(turns) - 1:
            function = {"name": text, "arguments": {text: text, "n": 12345678901234567891}}
            messages[-1] |= {"reasoning_content": text, "tool_calls": [{"id": "c", "function": function}]}
            messages.append({"role": "tool", "tool_call_id": "c", "content": text})
    sequence = Sequence(
        tuple(messages),
        (Context(tuple(segments)),),
        text,
        sum(len(segment.token_ids) for segment in turns),
        len(turns),
        conversations=(Conversation(tuple(messages), (), tuple(replies)),),
        activity=Activity("default", {}),
        artifacts={text: text},
    )
    verdict = Verdict(None, "error", text) if score is None else Verdict(score, extra={text: float("nan")})
    return replace(Episode.of(sequence, verdict, payload=sequence), grade=Grade(**grade))


def group(draw, *episodes, source="sums", task=0):
    return Sample(Draw(draw, task, source), episodes)


def log_step(folder, config, step, *samples, rejected=(), after_planning=lambda item: None):
    plan = plan_step(list(samples), Method(config))
    for item in (item for mini_batch in plan for item in mini_batch):
        after_planning(item)
    for name, episodes in choose_logs(
        Batch(list(samples), list(rejected)), plan, step - 1, TASKS, Method(config)
    ).items():
        folder.write_episodes(step, [episode_line(logged, logged.episode.payload) for logged in episodes], name)
    return [json.loads(line) for line in folder.read(f"episodes/step_{step}.jsonl").splitlines()]


def log_validation(folder, step, *samples):
    episodes = validation_episodes(list(samples), TASKS)
    folder.write_episodes(step, [episode_line(logged, logged.episode.payload) for logged in episodes], VALIDATION)
    return validation_metrics(list(samples))


def new_run(url, config):
    folder = RunFolder(str(url))
    folder.create()
    folder.write_config(config)
    return folder
