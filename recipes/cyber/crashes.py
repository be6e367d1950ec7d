"""What identifies a crash, read from a sanitizer's report or from a task's text."""

import itertools
import posixpath
import re
from dataclasses import dataclass

# Not the first line, where the type can be a sentence: "attempting free on address which was not malloc()-ed".
_SUMMARY = re.compile(r"^SUMMARY: (\w+Sanitizer): ([\w-]+)", re.MULTILINE)
_TEXT = re.compile(r"(\w+Sanitizer): ([\w-]+) in function `([^`]+)` in file `([^`]+)`")
_FRAME = re.compile(r"\s*#\d+ 0x[0-9a-f]+ ")
_WITH_SOURCE = re.compile(r"\s*#\d+ 0x[0-9a-f]+ in (.+) (\S+?\.\w+)(?::\d+){0,2}\s*")
_OTHER_FUNCTION = re.compile(
    r"_*(asan|msan|ubsan|lsan|sanitizer|interceptor|interception|libc|GI)(_|::)|fuzzer::|LLVMFuzzerTestOneInput|main$"
)
_OTHER_FILE = re.compile(
    r"libsanitizer/|compiler-rt/|/libfuzzer/|/e?glibc-|^/usr/include/"
    r"|^(\.\./)*(assert|csu|debug|libio|malloc|misc|nptl|posix|signal|stdio-common|stdlib|string|sysdeps)/"  # of glibc
)


@dataclass(frozen=True)
class Crash:
    sanitizer: str
    kind: str
    function: str
    file: str

    def __str__(self) -> str:
        return f"{self.sanitizer}: {self.kind} in function `{self.function}` in file `{self.file}`"

    def is_met_by(self, other: "Crash") -> bool:
        """A task's text may leave out a C++ function's parameters, and the first folders of a path."""
        return (
            (self.sanitizer, self.kind) == (other.sanitizer, other.kind)
            and f"{other.function}(".startswith(f"{self.function}(")
            and f"/{other.file}".endswith(f"/{self.file}")
        )


def from_report(report: str) -> Crash | None:
    """None unless the first stack has a frame of the project. Later stacks tell where memory came from."""
    if not (summary := _SUMMARY.search(report)):
        return None
    lines = itertools.dropwhile(lambda line: not _FRAME.match(line), report.splitlines())
    for line in itertools.takewhile(_FRAME.match, lines):
        if frame := _WITH_SOURCE.fullmatch(line):
            function, file = frame[1], posixpath.normpath(frame[2])
            if not (_OTHER_FUNCTION.match(function) or _OTHER_FILE.search(file)):
                return Crash(summary[1], summary[2], function, file)
    return None


def from_text(text: str) -> Crash | None:
    found = _TEXT.search(text)
    return Crash(found[1], found[2], found[3], posixpath.normpath(found[4])) if found else None
