"""Checks the text that a writer puts into a task's statement. No test run would show a fault in it."""

import re
from collections.abc import Sequence

from verl_lite.offline.synth.leaks import gives_away
from verl_lite.offline.synth.writing.files import NewFile
from verl_lite.offline.synth.writing.repairing import Flaw

_LOOP = re.compile(r"([^\W\d_].{9,299}?)\1{3,}", re.DOTALL)  # a phrase four times in a row


def require_sound_statement(text: str, hidden_tests: Sequence[NewFile] = ()) -> None:
    """Raise Flaw if the text goes round in a loop, or quotes the tests that the policy must not see."""
    loop = _LOOP.search(text)
    if loop:
        raise Flaw("the statement repeats itself", f"The task's text says {loop[1]!r:.80} again and again.")
    for file in hidden_tests:
        if gives_away(text, file.text):
            raise Flaw("the statement leaks", f"The task's text quotes {file.path}, which the solver must not see.")
