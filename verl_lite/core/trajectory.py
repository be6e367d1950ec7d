"""The record of a rollout, from the largest unit to the smallest.

    Sample     the group of episodes that came from one draw of a task
    Sequence   one episode, with all its tokens
    Context    one branch of the episode's dialogue, as the model saw it
    Segment    one turn in that branch, by the model or by its environment

Token ids are the record: sampled text is never tokenised again. A Sequence is large, so it stays in the object store.
The controller holds an Episode in its place, which has only its score, its lengths and other metadata.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from verl_lite.core.images import Image
from verl_lite.core.players import indices_by_player
from verl_lite.core.step import Player

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Routes = NDArray[np.integer]  # [tokens, layers, k]: the experts that the engine chose
Message = dict[str, Any]  # in OpenAI's form, except that a call's arguments are a dict; see images.py for images
ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
Status = Literal["ok", "error", "timeout"]  # how the grading of an episode went
Ending = Literal[
    "finished", "length", "max_turns", "timeout", "exit_code", "early_stop", "error", "other_player", "unfinished"
]
# The faults that the penalty rules can find in a turn, and what they can do to that turn's tokens.
Flag = Literal["malformed_call", "unknown_tool", "bad_arguments", "broken_markup", "garbled", "repetition", "overlong"]
Penalty = Literal["mask", "shape"]
PASS_SCORE = 0.5  # the default of reward.pass_score


@dataclass(frozen=True)
class Candidates:
    """The tokens that top-p and top-k left to choose from, at each sampled position.

    The trainer normalises over the same tokens, so that it trains the distribution that was sampled from.
    """

    ids: Ints  # [sum(counts)]: the candidates of all positions, one position after another
    counts: Ints  # [tokens]: how many of `ids` belong to each position

    @classmethod
    def from_lists(cls, sets: list[list[int]]) -> Self:
        """Pack one list of token ids for each position."""
        ids = [token_id for candidates in sets for token_id in candidates]
        counts = [len(candidates) for candidates in sets]
        return cls(np.array(ids, np.int32), np.array(counts, np.int32))

    @classmethod
    def concat(cls, pieces: "list[Candidates | None]") -> Self | None:
        """Join consecutive pieces. Return None if candidate replay is off, which it is for all pieces or for none."""
        present = [piece for piece in pieces if piece is not None]
        if not present:
            return None
        return cls(
            ids=np.concatenate([piece.ids for piece in present]),
            counts=np.concatenate([piece.counts for piece in present]),
        )


@dataclass(frozen=True)
class Sampled:
    """How each token of a model turn was sampled. The loss needs this to correct for a policy that has moved on."""

    logprobs: Floats  # [tokens]: under the distribution that the engine sampled from
    versions: Ints  # [tokens]: of the engine's weights, which may be updated in the middle of a turn
    candidates: Candidates | None = None  # only with candidate replay

    @classmethod
    def concat(cls, pieces: "list[Sampled]") -> Self:
        return cls(
            logprobs=np.concatenate([piece.logprobs for piece in pieces]),
            versions=np.concatenate([piece.versions for piece in pieces]),
            candidates=Candidates.concat([piece.candidates for piece in pieces]),
        )

    def head(self, count: int) -> "Sampled":
        """Return the record of the first `count` tokens."""
        candidates = None
        if self.candidates is not None:
            counts = self.candidates.counts[:count]
            candidates = Candidates(self.candidates.ids[: counts.sum()], counts)
        return Sampled(self.logprobs[:count], self.versions[:count], candidates)


@dataclass(frozen=True)
class ImageSpan:
    """The place of an image among tokens: those from `start` up to `end` stand for `image`.

    An image token outside every span, such as one that the model sampled, is an ordinary token.
    """

    image: Image
    start: int
    end: int


@dataclass(frozen=True)
class Segment:
    """One turn of a dialogue, as token ids.

    A turn of the model has `sampled`, and is trained on. A prompt or a tool's result has none, and is only context.
    """

    token_ids: Ints
    sampled: Sampled | None = None
    flags: frozenset[Flag] = frozenset()  # the faults that the penalty rules found in this turn
    penalty: Penalty | None = None  # "mask" takes the turn out of the loss, and "shape" rescales its advantage
    images: tuple[ImageSpan, ...] = ()  # with positions in this segment
    request: int | None = None  # which of the episode's requests to the model it answers

    @property
    def is_trained(self) -> bool:
        """Whether the turn's tokens count in the loss."""
        return self.sampled is not None and self.penalty != "mask"


def images_in(segments: Iterable[Segment]) -> tuple[ImageSpan, ...]:
    """Return the segments' images, with positions that count from the start of the first segment."""
    spans: list[ImageSpan] = []
    offset = 0
    for segment in segments:
        spans += [ImageSpan(span.image, offset + span.start, offset + span.end) for span in segment.images]
        offset += len(segment.token_ids)
    return tuple(spans)


@dataclass(frozen=True)
class Context:
    """One branch of a dialogue: the prompt, then every segment that followed it. It is one row for the trainer.

    Most episodes have one. Another begins when the history is rewritten, as by compaction or by a chat template that
    drops earlier reasoning, so that each token is trained in the context that it was sampled in.
    """

    segments: tuple[Segment, ...]
    # For routing replay: the experts of all tokens before the last generated one, each as it was first routed.
    routes: Routes | None = None

    def token_ids(self) -> Ints:
        return np.concatenate([segment.token_ids for segment in self.segments])

    def images(self) -> tuple[ImageSpan, ...]:
        return images_in(self.segments)

    def turns(self) -> list[Sampled]:
        """Return how each of the model's turns was sampled."""
        return [segment.sampled for segment in self.segments if segment.sampled is not None]


@dataclass(frozen=True)
class Conversation:
    """A branch of a dialogue as messages, with the tools that it offers. A Step may give one to replace the history.

    Those of a finished episode are for logs, judges and export, and end with a reply of the model. Training uses the
    token ids of a Context instead.
    """

    messages: tuple[Message, ...]
    tools: tuple[ToolSchema, ...] = ()
    # For each message that was sampled in this conversation: its Segment's `request`, and its index in `messages`.
    replies: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Activity:
    """What an agent did in an episode, for the metrics and the episode log."""

    harness: str  # its name
    counts: dict[str, int]  # such as of tool calls and compactions
    agent_output: str | None = None  # the end of what agent.command printed, if it exited with an error


@dataclass(frozen=True)
class Sequence:
    """One episode in full: the token ids that are trained on, and the text that is scored.

    It goes from the agent through the object store to the trainer. The controller sees only its Episode.
    """

    messages: tuple[Message, ...]  # the last conversation, which ends with the model's last reply
    contexts: tuple[Context, ...] = ()
    response: str = ""  # the whole text of the model's last reply
    response_length: int = 0  # generated tokens, in all turns
    turns: int = 0  # of the model
    ending: Ending = "finished"
    conversations: tuple[Conversation, ...] = ()
    activity: Activity | None = None  # None for a single reply without an agent
    score: float | None = None  # This and `artifacts` are set once the episode is verified.
    artifacts: dict[str, str | bytes] = field(default_factory=dict)
    tool_rewards: tuple[float, ...] | None = None  # the step rewards of verl's tools, if it had such tools
    turn_rewards: tuple[float, ...] | None = None  # from Steps, one for each turn of the model; None without any Step
    player: Player | None = None  # In a game of several players, each has an episode of its own.
    game: int | None = None  # which of the group's games it is from, if they have several players
    is_unfinished: bool = False  # whether it stopped before a Step said that the game was over
    pass_score: float = PASS_SCORE  # its source's reward.pass_score
    has_cut_turn: bool = False  # whether any turn of the model reached a limit of tokens

    @property
    def passed(self) -> bool:
        """Whether it has a score, and that is at least reward.pass_score."""
        return (self.score or 0) >= self.pass_score

    @property
    def truncated(self) -> bool:
        """Whether the episode ran out of tokens."""
        return self.ending == "length"

    @property
    def is_cut_off(self) -> bool:
        """Whether the episode, or any turn in it, ran out of tokens. Logs and metrics call this truncated."""
        return self.truncated or self.has_cut_turn


@dataclass(frozen=True)
class Verdict:
    """The result of scoring one episode. It also says whose fault a failure was.

    | `score`  | `status` | Meaning                                                                       |
    |----------|----------|-------------------------------------------------------------------------------|
    | a number | ok       | The reward function or the environment gave this score.                       |
    | a number | another  | The model broke or stalled its grader or its sandbox. The episode is trained. |
    | None     | any      | The infrastructure failed. The episode is left out of its group.              |
    """

    score: float | None = None
    status: Status = "ok"
    error: str | None = None
    extra: Mapping[str, float] = field(default_factory=dict)  # the other numbers that the reward gave, such as `acc`
    artifacts: Mapping[str, str | bytes] | None = None  # They move to the Sequence, and never reach the controller.
    traceback: str | None = None  # of the exception that `error` describes
    is_unfinished: bool = False  # The game stopped before it was over, so the score lacks the rest of it.
    answer_id: int | None = None  # a hash of the answer that the reward found and returned as `pred`, for maj@k

    @classmethod
    def failed_attempt(cls, error: str, *, traceback: str | None = None) -> Self:
        """Return the verdict on an episode whose failure is the model's fault."""
        return cls(0.0, "error", error, traceback=traceback)

    @property
    def is_failed_attempt(self) -> bool:
        """Whether the model broke or stalled its grader or its sandbox, and was given no credit."""
        return self.status != "ok" and self.score is not None and self.score <= 0

    @property
    def is_graded(self) -> bool:
        """Whether the score is the grader's opinion of the work, and does not stand for a failure."""
        return self.score is not None and not self.is_failed_attempt

    @property
    def accuracy(self) -> float:
        """The reward's `acc` if it gave one, and otherwise its score."""
        assert self.score is not None
        return self.extra.get("acc", self.score)

    def is_solved(self, pass_score: float) -> bool:
        """Return whether validation counts a pass: the reward's `acc` is at least 0.5, or else the score is enough."""
        if not self.is_graded:
            return False
        return self.accuracy >= (PASS_SCORE if "acc" in self.extra else pass_score)


def accuracies(groups: list[list[Verdict]]) -> list[list[float]]:
    """Return what validation averages. A failure of any kind counts as 0, or as the worst accuracy if that is lower."""
    of_scored = [verdict.accuracy for group in groups for verdict in group if verdict.score is not None]
    floor = min([0.0, *of_scored])

    def accuracy_of(verdict: Verdict) -> float:
        if verdict.is_unfinished and verdict.score is not None:
            return verdict.accuracy + floor  # See Sample.rewards.
        return verdict.accuracy if verdict.is_graded else floor

    return [[accuracy_of(verdict) for verdict in group] for group in groups]


@dataclass(frozen=True, slots=True)
class Grade:
    """What the graders of a whole group made of one episode, beyond its score. The defaults change nothing.

    The equations are those of the MiMo-V2.6 report.
    """

    rubric: float = 1.0  # S_sol · S_beh of Eq. 2, which multiplies the score
    quality: float = 1.0  # f of Eq. 3, by which the better passes of a group get more of its advantage
    hack: str | None = None  # the evidence, if a grader found that the episode cheated
    judgement: str | None = field(default=None, compare=False)  # the judge's reasons, for a person to read


@dataclass(frozen=True, slots=True)
class PenaltyCounts:
    """What the rules of `algorithm.penalties` found in an episode, and how many of its tokens they touched."""

    flags: tuple[Flag, ...] = ()  # each once for every turn that got it
    masked_tokens: int = 0  # taken out of the loss
    shaped_tokens: int = 0  # whose advantage is rescaled
    dropped_contexts: int = 0  # that have no trained turn left

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        segments = [segment for context in sequence.contexts for segment in context.segments]
        is_trained = [any(segment.is_trained for segment in context.segments) for context in sequence.contexts]
        return cls(
            flags=tuple(flag for segment in segments for flag in sorted(segment.flags)),
            masked_tokens=sum(len(segment.token_ids) for segment in segments if segment.penalty == "mask"),
            shaped_tokens=sum(len(segment.token_ids) for segment in segments if segment.penalty == "shape"),
            dropped_contexts=is_trained.count(False),
        )


@dataclass(frozen=True, slots=True)
class Episode:
    """One attempt at a task, without its tokens or its text: how it was scored, how long it was and how it ended.

    An advantage estimator or a group filter that has a parameter `episodes` gets a list of these, in the order of
    `rewards`. For example, `episode.passed`, `episode.turns` and `episode.verdict.extra["acc"]` are all at hand there.

    An episode that failed before its first token has no score, and versions of -1.
    """

    verdict: Verdict  # the score, and any other numbers that the reward gave
    response_length: int  # tokens that the model generated, in all turns
    total_length: int  # tokens in all contexts, with the prompts and the tools' results
    turns: int  # of the model
    ending: Ending
    oldest_version: int  # of the weights that sampled its tokens; each update raises the version
    newest_version: int
    payload: object = None  # the object store's handle to the Sequence
    activity: Activity | None = None  # None for a single reply without an agent
    grade: Grade = Grade()
    penalties: PenaltyCounts = PenaltyCounts()
    longest_context: int = 0  # tokens
    turn_rewards: tuple[float, ...] | None = None  # These three are those of its Sequence.
    player: Player | None = None
    game: int | None = None
    pass_score: float = PASS_SCORE  # its source's reward.pass_score

    @property
    def truncated(self) -> bool:
        """Whether the episode ran out of tokens."""
        return self.ending == "length"

    @property
    def is_cut_off(self) -> bool:
        """Whether the episode, or any turn in it, ran out of tokens. Logs and metrics call this truncated."""
        return self.truncated or "overlong" in self.penalties.flags

    @property
    def trained_length(self) -> int:
        """The number of generated tokens that count in the loss."""
        return self.response_length - self.penalties.masked_tokens

    @property
    def passed(self) -> bool:
        """Whether the score is at least reward.pass_score, and no grader found a hack."""
        return (self.verdict.score or 0) >= self.pass_score and not self.grade.hack

    @property
    def forfeits(self) -> bool:
        """Whether the episode gets the lowest reward, whatever its score."""
        return bool(self.grade.hack) or self.ending == "early_stop" or self.verdict.is_failed_attempt

    @classmethod
    def of(cls, sequence: Sequence, verdict: Verdict, payload: object = None) -> Self:
        """Summarise a scored sequence."""
        turns = [turn for context in sequence.contexts for turn in context.turns()]
        versions = np.concatenate([turn.versions for turn in turns]) if turns else np.array([-1])
        lengths = [sum(len(segment.token_ids) for segment in context.segments) for context in sequence.contexts]
        return cls(
            verdict=verdict,
            response_length=sum(len(turn.versions) for turn in turns),
            total_length=sum(lengths),
            turns=len(turns),
            ending=sequence.ending,
            oldest_version=int(versions.min()),
            newest_version=int(versions.max()),
            payload=payload,
            activity=sequence.activity,
            penalties=PenaltyCounts.of(sequence),
            longest_context=max(lengths, default=0),
            turn_rewards=sequence.turn_rewards,
            player=sequence.player,
            game=sequence.game,
            pass_score=sequence.pass_score,
        )


@dataclass(frozen=True, slots=True)
class Draw:
    """One use of a task for one group. Ids never repeat in a run, so two draws of the same text are two groups."""

    id: int
    task_index: int  # the task's position in the dataset
    source: str


@dataclass(frozen=True)
class Grading:
    """What it took to grade a group as a whole, by rubrics or by ranking.

    With an `error`, the graders came to no result, and the group is not trained on.
    """

    counts: dict[str, int] = field(default_factory=dict)
    error: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Sample:
    """The group of episodes that came from one draw of a task. Advantages compare the episodes of one group."""

    draw: Draw
    episodes: tuple[Episode, ...]
    rollout_s: float = 0.0  # seconds that it took to play, without the pauses for training
    grading: Grading = field(default_factory=Grading)
    lowest_score: float = 0.0  # among its source's episodes in its batch, or 0 if none is lower
    greedy: Episode | None = None  # one more episode, without tokens, for an estimator that takes `greedy_reward`

    @property
    def scored(self) -> list[Episode]:
        """The episodes that have a score. The others were lost to the infrastructure, and count for nothing."""
        return [episode for episode in self.episodes if episode.verdict.score is not None]

    @property
    def scores(self) -> list[float]:
        """The scores of the scored episodes, before the graders."""
        return [episode.verdict.score for episode in self.episodes if episode.verdict.score is not None]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the scored episodes, after the graders.

        A hack, an early stop or a broken grader never does better than the worst honest attempt. The rest of an
        unfinished game counts as that worst attempt too, or a player could escape a loss by running out of tokens.
        """
        scored = self.scored
        rewards = [score * episode.grade.rubric for episode, score in zip(scored, self.scores, strict=True)]
        floor = min([self.lowest_score, *rewards])
        # Earlier turns or a bonus in the outcome can hide a loss in a score, so last turns are also taken alone.
        last_turns = [
            min(episode.turn_rewards[-1], score - sum(episode.turn_rewards[:-1]))
            for episode, score in zip(scored, self.scores, strict=True)
            if episode.turn_rewards and episode.verdict.is_graded and not episode.verdict.is_unfinished
        ]
        rest_of_game = min([floor, *last_turns])
        for index, episode in enumerate(scored):
            if episode.verdict.is_unfinished:
                rewards[index] += rest_of_game
        floor = min([floor, *rewards])
        return [floor if episode.forfeits else reward for episode, reward in zip(scored, rewards, strict=True)]

    def by_player(self) -> "list[Sample]":
        """Return a group for each player's scored episodes, since only those are compared with each other."""
        scored = self.scored
        indices = indices_by_player(scored)
        if len(indices) <= 1:
            return [self]
        return [replace(self, episodes=tuple(scored[index] for index in of_player)) for of_player in indices.values()]

    @property
    def has_equal_rewards(self) -> bool:
        """Whether each player got the same reward in all of its scored episodes."""
        return all(len(set(group.rewards)) == 1 for group in self.by_player())

    @property
    def context_tokens(self) -> list[int]:
        """For each play of the task, the tokens of the longest context of all its players together."""
        tokens: dict[int, int] = {}
        for index, episode in enumerate(self.episodes):
            play = index if episode.game is None else episode.game
            tokens[play] = tokens.get(play, 0) + episode.longest_context
        return list(tokens.values())

    @property
    def attempts(self) -> int:
        """How often the task was played. A game of several players gives more episodes than that."""
        games = [episode.game for episode in self.episodes]
        return games.count(None) + len(set(games) - {None})

    @property
    def oldest_version(self) -> int:
        """The version of the weights that sampled the group's oldest token, which decides how stale it is."""
        return min(episode.oldest_version for episode in self.episodes if episode.turns)


StopReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Completion:
    """An engine's answer to one request: the new tokens, and how they were sampled."""

    token_ids: Ints  # ending with the stop id, if one was sampled
    sampled: Sampled
    reason: StopReason  # After "abort", the turn is not over, and is submitted again.
    # From the request's `routes_from` up to the last new token, which no forward pass has routed yet.
    routes: Routes | None = None

    @classmethod
    def join(cls, pieces: "list[Completion]") -> "Completion":
        """Join the pieces of a turn that was aborted and submitted again after each piece but the last."""
        routes = [piece.routes for piece in pieces if piece.routes is not None]
        return cls(
            token_ids=np.concatenate([piece.token_ids for piece in pieces]),
            sampled=Sampled.concat([piece.sampled for piece in pieces]),
            reason=pieces[-1].reason,
            routes=np.concatenate(routes) if routes else None,
        )
