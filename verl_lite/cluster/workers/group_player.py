"""Plays, scores and grades one group of episodes inside a harness host."""

import asyncio
import functools
import time
from collections import Counter
from dataclasses import dataclass, replace

from verl_lite.agent.harness import Harness
from verl_lite.agent.journal import Journal
from verl_lite.agent.model import Model
from verl_lite.agent.runner import Runner
from verl_lite.agent.spec import AgentSpecs
from verl_lite.agent.token_model import Generate, GenerationSpec, TokenModel
from verl_lite.algo.method import Method
from verl_lite.chat.template import ChatTemplate
from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.cluster.workers.peers import PeerClient
from verl_lite.core.errors import UsageError
from verl_lite.core.players import indices_by_player
from verl_lite.core.seeds import derive_seed
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Completion, Episode, Grading, Sample, Sequence
from verl_lite.rollout.protocol import Request, Sampling
from verl_lite.schedule.dispatch import Progress, RolloutOrder


@dataclass(frozen=True, eq=False)
class RunningGroup:
    """A group while it is played, with what a checkpoint or a progress report needs to know about it."""

    order: RolloutOrder
    journals: list[Journal]  # one for each episode
    progress: Progress  # of this group alone
    start_s: float  # on the runner's clock


class GroupPlayer:
    """Connects the agent loop to the replicas, the reward host and the store."""

    def __init__(self, setup: HostSetup, peers: PeerClient) -> None:
        config = setup.config
        self.last_completion_s = 0.0  # when a replica last answered, by time.monotonic
        self._config = config
        self._limits = setup.limits
        self._host_count = setup.host_count
        self._peers = peers
        self._method = Method(config)
        self.chat = ChatTemplate(config.model, config.data.apply_chat_template_kwargs)
        self._agent_specs = AgentSpecs(config)

    async def create_runner(self) -> Runner:
        """Check that this node can start the sandboxes, and return the runner of episodes, not yet started."""
        await self._agent_specs.check_sandboxes()
        self._runner = Runner(
            self._agent_specs,
            self._peers.score,
            self._host_count,
            score_together=self._peers.score_together,
            waits_out_outages=True,
        )
        return self._runner

    async def play(self, group: RunningGroup, task: Task) -> Sample:
        """Return the group's metadata once its episodes are scored and graded. Their tokens go to the store."""
        order = group.order
        agent_spec = self._agent_specs.of(task)
        is_training = not order.validation
        harnesses = agent_spec.validation_harnesses
        if is_training or order.under_trained_harness:
            harnesses = agent_spec.training_harnesses
        harness = harnesses[order.harness % len(harnesses)]
        models = [self._model(group, task, member) for member in range(len(order.replicas))]
        usage = Counter[str]()

        def note_generated(member: int) -> None:
            group.progress.ended[0, member] = True

        playing = self._runner.run_group(
            task,
            harness,
            models,
            training=is_training,
            on_generated=note_generated,
            usage=usage,
            journals=group.journals,
            first_game=order.earlier_attempts,
        )
        if is_training and self._method.plays_greedy_episode(task.source):
            played, greedy = await asyncio.gather(playing, self._play_greedily(group, task, harness))
        else:
            played = await playing
            greedy = None
        rollout_s = self._runner.clock.seconds() - group.start_s

        sequences = [sequence for sequence, _ in played]
        needs_tokens = is_training or order.is_logged or agent_spec.batch_source.validates_in_trainer
        payloads = await self._peers.store(sequences) if needs_tokens else [None] * len(played)
        episodes = tuple(
            Episode.of(sequence, verdict, payload)
            for (sequence, verdict), payload in zip(played, payloads, strict=True)
        )
        sample = Sample(order.draw, episodes, rollout_s, Grading(dict(usage)), greedy=greedy)
        if not (is_training and agent_spec.source.reward.has_graders):
            return sample
        for journal in group.journals:
            journal.waits_for("the graders", "grading")
        for members in indices_by_player(sequences).values():
            sample = await self._graded(sample, task, sequences, members)
        return sample

    async def _play_greedily(self, group: RunningGroup, task: Task, harness: Harness) -> Episode:
        """Play one more episode, at temperature 0. It is not trained on, and no checkpoint keeps its journal."""
        order = group.order
        generate = functools.partial(self._peers.generate, order.replicas[0])
        generation = self._generation(order, task, generate, member=0)
        model = TokenModel(replace(generation, sampling=Sampling(temperature=0.0)), order.seed)
        played = await self._runner.run_group(task, harness, [model], training=True)
        if len(played) > 1:
            raise UsageError("algorithm.adv_estimator: a game of several players has no one greedy reward")
        [(sequence, verdict)] = played
        return Episode.of(sequence, verdict)

    def _model(self, group: RunningGroup, task: Task, member: int) -> Model:
        """Return what gives one episode its replies: the policy, or a transcript."""
        make_policy = functools.partial(self._policy, group, task, member)
        batch_source = self._agent_specs.of(task).batch_source
        return batch_source.model(make_policy, self.chat, task, group.order.version)

    def _policy(self, group: RunningGroup, task: Task, member: int) -> Model:
        """Return a model that samples from the replica to which this episode was dispatched."""
        order = group.order
        replica = order.replicas[member]
        journal = group.journals[member]
        longest_contexts = group.progress.tokens[0]

        async def generate(request: Request) -> Completion:
            prompt_tokens = len(request.token_ids)
            longest_contexts[member] = max(longest_contexts[member], prompt_tokens)
            journal.waits_for(f"replica {replica}", "sampling")
            completion = await self._peers.generate(replica, request)
            longest_contexts[member] = max(longest_contexts[member], prompt_tokens + len(completion.token_ids))
            self.last_completion_s = time.monotonic()
            journal.waits_for("the agent", "tools")
            return completion

        generation = self._generation(order, task, generate, member)
        return TokenModel(generation, derive_seed(order.seed, order.earlier_attempts + member), journal)

    def _generation(self, order: RolloutOrder, task: Task, generate: Generate, member: int) -> GenerationSpec:
        if order.validation:
            sampling = Sampling.for_validation(self._config)
            limits = self._limits.validation
        else:
            sampling = Sampling.for_training(self._config)
            limits = self._limits.training
        source = self._config.source_spec(task.source)
        return GenerationSpec(
            self.chat,
            generate,
            sampling,
            max_response_length=source.data.max_response_length,
            max_model_len=limits[source.name],
            wave=order.waves[member] if order.waves else 1,
            kept_prompt_tokens=source.data.kept_prompt_tokens,
        )

    async def _graded(self, sample: Sample, task: Task, sequences: list[Sequence], members: list[int]) -> Sample:
        """Return the group with grades for `members`, one player's episodes, unless those are too few to train on."""
        scored_members = [member for member in members if sequences[member].score is not None]
        if len(scored_members) < self._method.advantages_of(task.source).min_group_size:
            return sample
        start_s = time.monotonic()
        without_tokens = [replace(sequences[member], contexts=()) for member in scored_members]
        grades, grading = await self._peers.grade(task, without_tokens)
        episodes = list(sample.episodes)
        for index, grade in grades.items():
            member = scored_members[index]
            episodes[member] = replace(episodes[member], grade=grade)
        counts = Counter(sample.grading.counts) + Counter(grading.counts)
        seconds = sample.grading.seconds + time.monotonic() - start_s
        total_grading = Grading(dict(counts), sample.grading.error or grading.error, seconds)
        return replace(sample, episodes=tuple(episodes), grading=total_grading)
