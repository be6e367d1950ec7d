'''How to write an environment: a class that gives each episode its tools, its state and its score.

This is a whole environment. It inherits from nothing, and every method is optional.

    from verl_lite import tool

    class GuessTheNumber:
        def __init__(self, max_guesses=7):
            self.guesses_left = max_guesses
            self.found = False

        def setup(self, task):
            self.secret = int(task.answer)

        @tool
        def guess(self, number: int) -> str:
            """Guess the secret number, and learn whether it is higher or lower."""
            if self.guesses_left == 0:
                return "You have no guesses left."
            self.guesses_left -= 1
            if number == self.secret:
                self.found = True
                return "Correct."
            return "Higher." if number < self.secret else "Lower."

        def verify(self, episode):
            return 1.0 if self.found else 0.0

Save it as guess.py, and set `agent.env=guess.py:GuessTheNumber`. The constructor gets `agent.env_kwargs`. Each row of
the data is a task, such as {"prompt": "Find my number, from 1 to 100.", "answer": 42}. Run `verl-lite check` with the
arguments of your run to find mistakes before any weights load.

An episode goes like this.

1. A new instance is made, and `setup` gets the task. Episodes run at the same time, so keep their state on `self`.
2. The model sees the prompt, what `first_message` returns, and the tools. A tool's name, typed parameters and docstring
   are all that it knows of it.
3. Each call in the model's reply runs, and the model sees what it returned: text, a JSON value or PIL images.
4. A reply without a call goes to `step`, which answers with a Step. Without that method, the reply ends the episode.
5. That repeats until a Step says that it is done, or the model reaches its limit of turns, tokens or time.
6. `verify` gives the outcome. Without that method, `reward.fn` does. The score is the outcome plus the Steps' rewards.
7. `close` is called, however the episode ended.

A method may be sync or async. A sync one runs on a thread of the episode's own, so it may block. `setup`, `verify` and
the other methods of an episode get more by naming a parameter:

- `task` is the Task, with its `prompt`, `answer` and `extra_info`.
- `sandbox` is the episode's Sandbox, the place to run anything that the model wrote. A tool may name it too, and the
  model does not see that parameter. Whatever takes it must be async: `result = await sandbox.run("pytest")`.
- `judge` is the Judge that reward.judge describes, or None.
- `user` is the SimulatedUser, for `step` and `first_message`. Whatever takes it must be async.

What an exception means depends on where it is raised:

- In a tool, the model sees the error as the tool's result, and the episode goes on.
- In `step` or `verify`, the episode is a failed attempt, since breaking them must not pay better than a wrong answer.
- In `setup` or `first_message`, the episode is left out of its group, since the model has done nothing yet.
- `verl_lite.InfraError` leaves the episode out wherever it is raised. Use it only for what the model cannot cause.
'''

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from verl_lite.core.step import Step
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Message, Sequence, Verdict

# The turns of a scripted episode. Each is a call, {"name": …, "arguments": {…}}, or the text of the last reply.
Script = list[dict[str, Any] | str]


class Environment(Protocol):
    """The methods that an environment may have. verl_lite/agent/environment.py opens with an example.

    One instance serves one episode. Most environments need only `setup`, and `step` or `verify` with some tools.
    """

    def setup(self, task: Task) -> None:
        """Prepare the episode's state, within agent.setup_timeout_s. It is called before the model sees anything."""

    def time_limit(self) -> float | None:
        """Return the seconds that the task gives the model. It is called after `setup`. agent.timeout_s holds too."""

    def tools(self) -> Iterable[Callable[..., Any] | str]:
        """Return the episode's tools, if they depend on the task. It is called after `setup`.

        Each is a typed function or an entry as in agent.tools, such as "bash" or "mcp:python server.py". Without this
        method, the tools are the methods that are marked with `tool`.
        """

    def first_message(self) -> str | list[Message] | Step | None:
        """Return what the model is told after the task's prompt. With this method, a row needs no prompt.

        A game of several players returns a Step that names the first of them.
        """

    def step(self, reply: str) -> Step:
        """Answer a reply that calls no tool, within agent.tool_timeout_s. `reply` is its text without the reasoning.

        A parameter `player` gets the player who wrote it, and `message` gets the whole reply as a chat message.
        `completion` gets it with its numbers of `tokens` and `prompt_tokens`, and whether it was `truncated`.
        """

    def verify(self, episode: Sequence) -> float | dict[str, float] | Verdict:
        """Return the score of the finished episode, within reward.timeout_s.

        `episode.response` is the model's last reply, and `episode.messages` is the conversation. To log other numbers
        too, return a dict such as {"score": 1.0, "guesses": 4}. The rewards of Steps are added to the score. In a game,
        it is called for each player, who is `episode.player`.
        """

    def close(self) -> None:
        """Release what the episode holds. It is called once, however the episode ended, and also if `setup` raised."""

    def tasks(self) -> Iterable[dict[str, Any]]:
        """Return the rows to train on, for a run that names no files. It must give the same rows every time.

        This method must be sync, and its instance plays no episode.
        """

    def validation_tasks(self) -> Iterable[dict[str, Any]]:
        """Return the rows to validate on, for a run that takes its training rows from `tasks`."""

    def read_task(self, task: Task, folder: Path) -> Task:
        """Return the task, completed or corrected, while its row is loaded from a file in `folder`.

        Raise ValueError to refuse the row. This method must be sync, and its instance plays no episode.

        If the class lists the fields that it reads in `row_fields`, a column `Time Limit` arrives as `time_limit`, and
        an empty cell of such a field is left out.
        """

    def score_group(self, episodes: list[Sequence]) -> list[float | None]:
        """Return a new score for each scored episode of a training group, for a reward that compares them.

        None leaves an episode out of the group. It is called on a new instance, without `setup`.
        """

    def snapshot(self) -> str | bytes:
        """Return the episode's state, that of the sandbox too. A checkpoint calls it between tool calls and steps.

        Without `snapshot` and `restore`, an episode that has had a tool call or a step starts anew after a restart.
        """

    def restore(self, snapshot: Any) -> None:
        """Go back to what `snapshot` returned. After a restart it is called on a new instance, after `setup`."""

    def audit(self, task: Task) -> "Audit":
        """Return what `verl-lite audit` should try on the task. It is called after `setup`, and no episode follows."""


@dataclass(frozen=True)
class Audit:
    """What `verl-lite audit` tries on a task: a solution that must score well, and shortcuts that must not.

    A script is a list of the model's turns. Each is a call, as {"name": …, "arguments": {…}}, or the text of a reply.
    Every field is optional, and a gate whose fields are missing is reported as skipped. A repair returns new values for
    fields of the task's row, or None if it cannot be made.
    """

    solution: Script | None = None
    shortcuts: dict[str, Script] = field(default_factory=dict)  # by names such as "deleting the tests"
    faults: list[str] = field(default_factory=list)  # that the environment found itself; any of them rejects the task
    min_solution_score: float = 1.0
    max_shortcut_score: float = 0.0
    ruled_out: frozenset[str] = frozenset()  # the shortcuts and exploits that cannot apply, which are not played

    reference: str = ""  # the solution as a judge should read it, such as a patch
    tests: str = ""  # the tests as a judge should read them
    checks: dict[str, str] = field(default_factory=dict)  # the text of each check of the new behaviour, by its name
    unasked_checks: dict[str, str] | None = None  # those that a rule finds too strict, each with the reason
    drop_checks: Callable[[list[str]], dict[str, Any] | None] | None = None  # the repair that stops counting these

    solved_files: dict[str, str] = field(default_factory=dict)  # the files that the solution changes, as it leaves them
    remove_paths: Callable[[list[str]], dict[str, Any] | None] | None = None  # the repair that deletes these in setup
    undo: Script | None = None  # the calls that take back all that the model has done

    # It runs the checks once, with the solution or without, and returns what went wrong or None. Without it, each rerun
    # is a whole episode.
    rerun: Callable[[bool], Awaitable[str | None]] | None = None
    # It tries up to so many slightly wrong solutions, and returns whether each one passes, by a description of it.
    try_mutants: Callable[[int], Awaitable[dict[str, bool]]] | None = None
