"""Plays episodes through the real runner, on an engine that follows a script."""

import contextlib
import json

import numpy as np

from tests.support.config import make_config
from tests.support.episodes import turn
from tests.support.models import END
from verl_lite.agent.blueprint import Blueprints
from verl_lite.agent.chat import Chat
from verl_lite.agent.runner import Runner
from verl_lite.agent.token_model import Generator, TokenModel
from verl_lite.config.agent_checks import locate_agent
from verl_lite.data.task import Task
from verl_lite.rollout.protocol import Completion, Sampling
from verl_lite.trajectory import Verdict

TASK = Task([{"role": "user", "content": "What is 12 + 3?"}], "15", "default", {})


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def xml_call(name, /, **arguments):
    parameters = "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
    return f"<tool_call><function={name}>{parameters}</function></tool_call>"


class Script:
    """An engine that gives these replies in order: each is text, token ids, or an async function that returns one."""

    def __init__(self, chat, replies):
        self.requests, self._chat, self._replies = [], chat, list(replies)

    async def generate(self, request):
        self.requests.append(request)
        reply = self._replies.pop(0)
        reply = await reply() if callable(reply) else reply
        whole = [*self._chat.encode(reply), END] if isinstance(reply, str) else reply
        ids = np.array(whole[: request.max_tokens], np.int32)
        return Completion(ids, turn(ids, -ids).sampled, "stop" if ids[-1] in request.stop_ids else "length")


def agent_config(model, overrides=None):
    return locate_agent(make_config({"model.path": model, "data.max_response_length": 4000} | (overrides or {})))


async def _one(task, sequence):
    return Verdict(1.0)


class Stage:
    def __init__(self, config):
        blueprints = Blueprints(config)
        self.config, self.blueprint, self.chat = config, blueprints.of(TASK), Chat(config.model, {})
        self.runner = Runner(blueprints, _one)

    def model(self, generate):
        return TokenModel(Generator(self.chat, generate, Sampling(), self.config.data.max_response_length, 16384), 0)

    async def play_group(self, *scripts, task=TASK):
        models = [self.model(Script(self.chat, replies).generate) for replies in scripts]
        return await self.runner.run_group(task, self.blueprint.training[0], models, training=True)

    async def play(self, *replies, task=TASK):
        return (await self.play_group(replies, task=task))[0]


@contextlib.asynccontextmanager
async def stage(model, overrides=None):
    running = Stage(agent_config(model, overrides))
    await running.runner.start()
    try:
        yield running
    finally:
        await running.runner.close()


async def play(model, overrides, *replies):
    async with stage(model, overrides) as running:
        return await running.play(*replies)


def observations(sequence):
    return [message["content"] for message in sequence.messages if message["role"] == "tool"]


def trained_ids(sequence):
    return [s.token_ids.tolist() for context in sequence.contexts for s in context.segments if s.sampled]
