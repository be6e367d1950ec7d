"""A function task: finding the code in a reply, and testing it."""

import json
import re
import textwrap
from pathlib import Path

from verl_lite import Sandbox

from .rows import FunctionRow

_CHECKER = Path(__file__).with_name("checker.py").read_text()
_FENCED = re.compile(r"^ *```[\w+-]* *\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)


def pieces_of(reply: str, row: FunctionRow) -> list[str]:
    """The source to run, in order. The reply is the function's body, or has the whole function, fenced or not."""
    reply = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    blocks: list[str] = _FENCED.findall(reply) or [reply]
    for block in map(textwrap.dedent, reversed(blocks)):
        if re.search(rf"^def {row.entry_point}\(", block, re.MULTILINE):
            return [row.stub, block]
    body = blocks[-1].lstrip("\n")
    return [row.stub.removesuffix("\n") + "\n" + (body if body[:1].isspace() else textwrap.indent(body, "    "))]


async def failure_of(sandbox: Sandbox, row: FunctionRow, reply: str) -> str | None:
    """Why the reply does not pass, if so."""
    task = json.dumps(row.model_dump() | {"pieces": pieces_of(reply, row)})
    result = await sandbox.run(["python3", "-I", "-c", _CHECKER], stdin=task, timeout_s=row.verifier_timeout_sec)
    if result.limit:
        return f"the tests ran over the {result.limit} limit"
    return (result.output.strip().rpartition("\n")[2] or "the tests were killed") if result.exit_code else None
