"""A function task: testing the code in a reply."""

import json
from pathlib import Path

from verl_lite import CommandResult, Sandbox

from .rows import FunctionRow

_REPLIES, _CHECKER = (Path(__file__).with_name(name).read_text() for name in ("replies.py", "checker.py"))


async def failure_of(sandbox: Sandbox, row: FunctionRow, reply: str) -> str | None:
    """Why the reply does not pass, if so."""

    async def run(program: str, **task: object) -> CommandResult:
        command = ["python3", "-I", "-W", "ignore", "-c", program]
        return await sandbox.run(command, stdin=json.dumps(task), timeout_s=row.verifier_timeout_sec)

    result = await run(_REPLIES, reply=reply, stub=row.stub, entry_point=row.entry_point)
    if not (result.exit_code or result.limit):
        result = await run(_CHECKER, pieces=json.loads(result.output), **row.model_dump())
    if result.limit:
        return f"the tests ran over the {result.limit} limit"
    return (result.output.strip().rpartition("\n")[2] or "the tests were killed") if result.exit_code else None
