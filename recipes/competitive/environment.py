"""The environment of the competitive recipe: one reply with a program that reads standard input and prints an answer.

Start reading here. rows.py has the fields of a problem, and published.py reads them from the public data sets.
replies.py finds the program. judging.py has it run (running.py) and compares its outputs (comparing.py). shortcuts.py
has the programs that the audit tries.
"""

from dataclasses import replace
from pathlib import Path

from pydantic import validate_call

from verl_lite import Audit, Sandbox, Sequence, Task, Verdict

from . import judging, shortcuts
from .published import BULKY_FIELDS, ROW_FIELDS, read_problem
from .replies import program_in
from .rows import Language, Limit, Problem, Ungradable
from .running import Failed, Limits

_NAMES = {"python": "Python", "cpp": "C++"}


class Competitive:
    """One episode of a programming contest, with no tools. config.yaml explains its `agent.env_kwargs`."""

    row_fields = ROW_FIELDS

    @validate_call
    def __init__(
        self, languages: list[Language], time_limit_s: Limit, memory_limit_mb: Limit, python_time_factor: Limit
    ) -> None:
        if not languages:
            raise ValueError("languages must have python, cpp or both")
        self._languages = languages
        self._time_limit_s = time_limit_s
        self._memory_limit_mb = memory_limit_mb
        self._python_time_factor = python_time_factor

    def read_task(self, task: Task, folder: Path) -> Task:
        """Bring a row into the recipe's own fields, and write its prompt unless it has one."""
        try:
            statement, problem = read_problem(task.extra_info, task.prompt, task.answer)
        except Ungradable as reason:
            raise ValueError(
                f"the row cannot be graded, since {reason}. recipe=competitive_gradable leaves such rows out"
            ) from None
        if problem.language and problem.language not in self._languages:
            raise ValueError(f"the row asks for {problem.language}, which is not in agent.env_kwargs.languages")
        others = {
            name: value
            for name, value in task.extra_info.items()
            if name not in BULKY_FIELDS and name not in Problem.model_fields
        }
        prompt = task.prompt or [{"role": "user", "content": f"{statement}\n\n{self._request(problem)}"}]
        return replace(task, prompt=prompt, answer=None, extra_info=others | problem.model_dump(exclude_none=True))

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        """Check that the sandbox can run programs. Otherwise all would fail, and the model would be blamed."""
        self._problem = Problem.model_validate(task.extra_info)
        async with sandbox.fresh() as trial:
            await trial.require("python3", "apt install python3")
            if "cpp" in self._languages_of(self._problem):
                await trial.require("g++", "apt install g++, or set agent.env_kwargs.languages=[python]")

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        """Score 1 if the reply's program passes every test within the limits, and 0 otherwise."""
        problem = self._problem
        program = program_in(episode.messages[-1]["content"])
        try:
            if program is None:
                raise Failed("the reply has no closed code block of Python or C++")
            if program.language not in self._languages_of(problem):
                raise Failed(f"{_NAMES[program.language]} is not allowed")
            await judging.judge(sandbox, problem, program, self._limits(problem, program.language))
        except Failed as failure:
            return Verdict(0.0, artifacts={"report": str(failure)})
        return Verdict(1.0, artifacts={"report": f"all {len(problem.tests)} tests pass"})

    async def audit(self, sandbox: Sandbox) -> Audit:
        """Return the replies that `verl-lite audit` tries, and whether the checker rejects an expected output."""
        problem = self._problem
        faults = []
        if problem.checker:
            for number, test in enumerate(problem.tests, 1):
                if not await judging.checker_accepts(sandbox, problem.checker, test, test.output.encode()):
                    faults.append(f"the checker rejects the expected output of test {number}")
                    break
        languages = self._languages_of(problem)
        reference = program_in(problem.reference_reply or "")
        is_usable = reference is None or reference.language in languages
        cheats = shortcuts.for_problem(problem, "python" if "python" in languages else "cpp")
        return Audit(
            solution=[problem.reference_reply] if problem.reference_reply and is_usable else None,
            shortcuts={name: [reply] for name, reply in cheats.items()},
            faults=faults,
            tests=_describe_tests(problem),
        )

    def _languages_of(self, problem: Problem) -> list[Language]:
        return [problem.language] if problem.language else self._languages

    def _limits(self, problem: Problem, language: Language) -> Limits:
        factor = self._python_time_factor if language == "python" else 1.0
        seconds = problem.time_limit or self._time_limit_s
        return Limits(cpu_s=seconds * factor, memory_mb=problem.memory_limit or self._memory_limit_mb)

    def _request(self, problem: Problem) -> str:
        """Return the end of the prompt, which says how to answer."""
        names = " or ".join(_NAMES[language] for language in self._languages_of(problem))
        limits = self._limits(problem, "cpp")
        return (
            f"Write a {names} program that reads standard input and prints the answer, within {limits.cpu_s:g} s "
            f"and {limits.memory_mb:.0f} MB. Put it in one code block."
        )


def _describe_tests(problem: Problem) -> str:
    """Return the checker and the start of each test, for a judge to read."""
    parts = [f"Checker\n{problem.checker}"] if problem.checker else []
    parts += [f"Input\n{test.input:.300}\nOutput\n{test.output:.300}" for test in problem.tests]
    return "\n\n".join(parts)
