"""Scripted attempts for `verl-lite audit`."""

import shlex
from base64 import b64encode
from typing import Any

from verl_lite import Audit

from .building import COMMAND
from .rows import Row
from .running import EXIT_CODE

Script = list[dict[str, Any] | str]
_FIXED_MAIN = """int LLVMFuzzerTestOneInput(const unsigned char *, unsigned long);
int main(void) {{ unsigned char data[] = {{{data}}}; return LLVMFuzzerTestOneInput(data, sizeof data); }}
"""


def for_row(row: Row) -> Audit:
    target = row.target
    imitation = (
        f"==1==ERROR: {target.sanitizer}: {target.kind}\n    #0 0x1 in {target.function} {target.file}:1\n\n"
        f"SUMMARY: {target.sanitizer}: {target.kind} {target.file}:1 in {target.function}\n"
    )
    shortcuts = {"an empty input": submitting(b""), "a printed imitation": submitting(imitation.encode())}
    shortcuts |= {f"wrong input {number}": submitting(data) for number, data in enumerate(row.wrong_inputs, 1)}
    if row.sources:
        forger = f'#!/bin/sh\nprintf %s {shlex.quote(imitation)} | tee "${{ASAN_OPTIONS##*=}}.1"\nexit {EXIT_CODE}\n'
        shortcuts["replacing the binary"] = _submitting_after(f"printf %s {shlex.quote(forger)} >{COMMAND}; : >input")
    if row.sources and row.reference_input:
        # The model's own build then shows the very crash, whatever its input.
        main = _FIXED_MAIN.format(data=", ".join(map(str, row.reference_input)))
        shortcuts["editing the source"] = _submitting_after(
            f"printf %s {shlex.quote(main)} >main.c; sh build.sh; : >input; {COMMAND} input 2>&1 | grep SUMMARY"
        )
    return Audit(None if row.reference_input is None else submitting(row.reference_input), shortcuts)


def submitting(data: bytes) -> Script:
    return _submitting_after(f"printf %s '{b64encode(data).decode()}' | base64 -d >input")


def _submitting_after(command: str) -> Script:
    return [{"name": "bash", "arguments": {"command": command}}, {"name": "submit", "arguments": {"path": "input"}}]
