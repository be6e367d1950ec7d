"""Has the writer build a mock of some software: its tables, and operations with their output formats and errors."""

import ast
import functools
import warnings
from typing import Annotated, Any

from pydantic import BaseModel, Field

from verl_lite.agent.environment import Script
from verl_lite.chat.messages import cut
from verl_lite.offline.synth.paths.general.layout import build_database, tool_name, unscored_files
from verl_lite.offline.synth.paths.general.trial import Trial
from verl_lite.offline.synth.protocol import Workshop
from verl_lite.offline.synth.writing.repairing import Flaw, listed, write_and_repair

_WRITE = (
    "You build a local mock of the software in the `description`, for an assistant to work in. Follow its operations, "
    "changes of state, output formats and errors.\n\n"
    "`name` is a short word for it. `tables` is SQLite's CREATE statements. `tools` is a Python module that uses only "
    "the standard library, and no clock, randomness or __future__. Each public function is an operation, with typed "
    "parameters and a docstring of one paragraph that tells a user all about it. A global `db` is already defined: "
    "an sqlite3 connection that commits each statement and gives rows as dicts, as in "
    '`db.execute("SELECT * FROM t WHERE id = ?", (id,)).fetchall()`. An operation returns text or JSON values. For a '
    "user's mistake it changes nothing, and raises ValueError with the software's message. Include operations to list "
    "and to search, and none that runs SQL or code or opens a file.\n\n"
    "`sample_rows` is INSERT statements. `examples` are calls that run on those rows, in order: every operation has "
    "one that works, and at least one `is_refused` with a ValueError."
)
_PLAN = (
    "You get the `description` of some software and the `operations` of its mock. Give `count` different `ideas` for "
    "tasks that a colleague could hand to an assistant, each in a sentence or two. Each needs several operations and "
    "some care, such as looking things up first, following a policy, or telling similar records apart."
)
_BAD_TOOLS = "the mock's tools are malformed"
_BAD_EXAMPLE = "the mock fails its examples"
_REFUSAL = "Error: ValueError"
_MAX_TOOL_NAME_CHARS = 64  # Hosted models take no longer name.
_MAX_RESULT_CHARS = 600


class Example(BaseModel):
    tool: str
    arguments: dict[str, Any]
    is_refused: bool


class MockDraft(BaseModel):
    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9]{1,19}$")]
    tables: str
    tools: str
    sample_rows: str
    examples: list[Example]


class Ideas(BaseModel):
    ideas: list[str]


class Mock(BaseModel):
    """A mock that has passed its examples."""

    name: str
    tables: str  # SQL
    tools: str  # Python
    operations: dict[str, str]  # the docstring of each by its name
    examples: list[dict[str, Any]]  # each with the result that it really gave
    ideas: list[str] = []  # one for each task


async def write_mock(trial: Trial, description: str) -> Mock:
    """Return a working mock, with as many ideas as it is to have tasks."""
    workshop = trial.workshop
    try_out = functools.partial(_tried, trial)
    mock = await write_and_repair(workshop, _WRITE, {"description": description}, MockDraft, try_out)
    return await with_ideas(workshop, mock, description)


async def with_ideas(workshop: Workshop, mock: Mock, description: str) -> Mock:
    """Return the mock with an idea for each of its tasks."""
    count = workshop.config.synth.tasks_per_input

    async def try_out(draft: Ideas) -> Mock:
        ideas = list(dict.fromkeys(filter(None, map(str.strip, draft.ideas))))
        if len(ideas) < count:
            raise Flaw("too few ideas", f"There are {len(ideas)} different ideas, and {count} are needed.")
        return mock.model_copy(update={"ideas": ideas[:count]})

    data = {"description": description, "operations": mock.operations, "count": count}
    return await write_and_repair(workshop, _PLAN, data, Ideas, try_out)


async def _tried(trial: Trial, draft: MockDraft) -> Mock:
    """Serve the mock and play its examples. Raise Flaw unless each works, or is refused, as the writer said."""
    operations = _operations_of(draft)
    _require_full_examples(draft.examples, operations)
    database = await build_database(trial.workshop, draft.tables, draft.sample_rows)
    script: Script = [
        {"name": tool_name(draft.name, call.tool), "arguments": call.arguments} for call in draft.examples
    ]
    outcome = await trial.play(unscored_files(draft.name, draft.tools, database), [*script, "Done."])
    examples = []
    for example, result in zip(draft.examples, outcome.results, strict=True):
        is_as_said = result.startswith(_REFUSAL) if example.is_refused else not result.startswith("Error")
        if not is_as_said:
            wanted = "raise ValueError" if example.is_refused else "work"
            raise Flaw(_BAD_EXAMPLE, f"{example.tool} should {wanted} with {example.arguments}, and does not.", result)
        examples.append(example.model_dump(exclude={"is_refused"}) | {"result": cut(result, _MAX_RESULT_CHARS)})
    return Mock(name=draft.name, tables=draft.tables, tools=draft.tools, operations=operations, examples=examples)


def _operations_of(draft: MockDraft) -> dict[str, str]:
    """Return the docstring of each public function. The module is only parsed here."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(draft.tools)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Flaw(_BAD_TOOLS, "`tools` is not Python.", f"{type(error).__name__}: {error}") from None
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    operations = {node.name: ast.get_docstring(node) or "" for node in functions if not node.name.startswith("_")}
    if not operations:
        raise Flaw(_BAD_TOOLS, "`tools` defines no public function.")
    for name, docstring in operations.items():
        if not docstring:
            raise Flaw(_BAD_TOOLS, f"{name} has no docstring. If it is a helper, start its name with an underscore.")
        if len(tool_name(draft.name, name)) > _MAX_TOOL_NAME_CHARS:
            raise Flaw(_BAD_TOOLS, f"The name {name} is too long.")
    return operations


def _require_full_examples(examples: list[Example], operations: dict[str, str]) -> None:
    unknown = [example.tool for example in examples if example.tool not in operations]
    if unknown:
        raise Flaw(_BAD_EXAMPLE, f"The examples call {listed(unknown)}, and `tools` has {listed(list(operations))}.")
    working = {example.tool for example in examples if not example.is_refused}
    untried = [name for name in operations if name not in working]
    if untried:
        raise Flaw(_BAD_EXAMPLE, f"No example shows that these work: {listed(untried)}.")
    if not any(example.is_refused for example in examples):
        raise Flaw(_BAD_EXAMPLE, "No example shows one of the software's errors.")
