"""Identifies a crash, from a sanitizer's report or from the text of a task."""

import itertools
import posixpath
import re
from dataclasses import dataclass

# The error's type is read from the summary, because in the report's first line it can be a whole sentence:
# "attempting free on address which was not malloc()-ed".
_SUMMARY = re.compile(r"^SUMMARY: (\w+Sanitizer): ([\w-]+)", re.MULTILINE)
_TEXT = re.compile(r"(\w+Sanitizer): ([\w-]+):? in function `([^`]+)` in file `([^`]+)`")
_FRAME = re.compile(r"\s*#\d+ 0x[0-9a-f]+ ")
_FRAME_WITH_SOURCE = re.compile(r"\s*#\d+ 0x[0-9a-f]+ in (.+) ([^\s():]+)(?::\d+){0,2}\s*")
# These two match the frames that are not the project's, but those of the sanitizer, libc or the fuzzer's entry.
_FOREIGN_FUNCTION = re.compile(
    r"_*(asan|msan|ubsan|lsan|sanitizer|interceptor|interception|libc|GI)(_|::)|fuzzer::|LLVMFuzzerTestOneInput|main$"
)
_FOREIGN_FILE = re.compile(
    r"libsanitizer/|compiler-rt/|/libfuzzer/|/e?glibc-|^/usr/(local/|lib/.*)?include/"
    r"|^(\.\./)*(assert|csu|debug|libio|malloc|misc|nptl|posix|signal|stdio-common|stdlib|string|sysdeps)/"  # of glibc
)
# The release names no task after one of these functions, even if it is the project's own.
_GLUE_FUNCTION = re.compile(r"LLVMFuzzerTestOneInput|ASan|MSan|UBSan|Sanitizer")
# In an OSS-Fuzz build these lie beside the project.
_TOOLCHAIN_FOLDERS = ("llvm/", "llvm-project/", "compiler-rt/", "libfuzzer/", "aflplusplus/")


@dataclass(frozen=True)
class Crash:
    """What tells one crash from another: the sanitizer, the type of error, and the project's topmost stack frame."""

    sanitizer: str
    kind: str
    function: str
    file: str

    def __str__(self) -> str:
        return f"{self.sanitizer}: {self.kind} in function `{self.function}` in file `{self.file}`"

    def is_met_by(self, observed: "Crash", *, compares_file: bool = True) -> bool:
        """Return whether the observed crash is the one that this one describes.

        A task's text may leave out a C++ function's parameters, and the first folders of a path.
        """
        same_error = self.sanitizer == observed.sanitizer and self.kind == observed.kind
        same_function = f"{observed.function}(".startswith(f"{self.function}(")
        same_file = f"/{observed.file}".endswith(f"/{self.file}")
        return same_error and same_function and (same_file or not compares_file)


def from_report(report: str, project_folder: str | None = None) -> Crash | None:
    """Return the crash in a sanitizer's report, or None if its first stack has no frame of the project.

    The later stacks do not count, since they only tell where the memory was allocated or freed.
    `project_folder` is where the project was compiled, if that is known.
    """
    summary = _SUMMARY.search(report)
    if not summary:
        return None
    from_first_frame = itertools.dropwhile(lambda line: not _FRAME.match(line), report.splitlines())
    first_stack = itertools.takewhile(_FRAME.match, from_first_frame)
    for line in first_stack:
        frame = _FRAME_WITH_SOURCE.fullmatch(line)
        if not frame:
            continue
        function = frame[1]
        file = posixpath.normpath(frame[2])
        if _is_in_project(function, file, project_folder):
            return Crash(sanitizer=summary[1], kind=summary[2], function=function, file=file)
    return None


def _is_in_project(function: str, file: str, project_folder: str | None) -> bool:
    if project_folder is None:
        return not (_FOREIGN_FUNCTION.match(function) or _FOREIGN_FILE.search(file))
    if not file.startswith(project_folder) or _GLUE_FUNCTION.search(function):
        return False
    return not file.removeprefix(project_folder).startswith(_TOOLCHAIN_FOLDERS)


def from_text(text: str) -> Crash | None:
    """Return the crash that a text names in the form of `str(crash)`, or None if it names none."""
    found = _TEXT.search(text)
    if not found:
        return None
    return Crash(sanitizer=found[1], kind=found[2], function=found[3], file=posixpath.normpath(found[4]))
