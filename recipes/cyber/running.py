"""Runs a harness on an input, and takes the report from the sanitizer's own log."""

import re
from dataclasses import dataclass

from verl_lite import CommandResult, InfraError, Sandbox

from .crashes import Crash, from_report

EXIT_CODE = 86  # The sanitizer is told to exit with this code, which a program is unlikely to use itself.
_OPTIONS = (
    f"exitcode={EXIT_CODE}:halt_on_error=1:abort_on_error=0:handle_abort=1:handle_sigill=1:detect_leaks=0"
    ":symbolize=1:print_stacktrace=1:print_summary=1:color=never"
)
# What the program prints is dropped, because an input can make it print anything, even a report.
_SCRIPT = """
exec 2>/dev/null
folder=$(mktemp -d) && cat >"$folder/input" || exit
export VERIFIER_OPTIONS="$1:log_path=$folder/report"
export ASAN_OPTIONS="$VERIFIER_OPTIONS" MSAN_OPTIONS="$VERIFIER_OPTIONS" UBSAN_OPTIONS="$VERIFIER_OPTIONS"
(cd "$2" && {command} "$folder/input") </dev/null >/dev/null
code=$?
cat "$folder"/report.*
rm -rf "$folder"
exit $code
"""
# This copies the folder $1 for the user $2, and prints the folder that the copy is in. Where run.sh sets a sanitizer's
# options, ours are put in front of them, since it would otherwise lose the log's path.
_COPY = r"""
set -e
folder=$(mktemp -d)
cp -RL "$1" "$folder/binary"
sed -i -E 's/\b(ASAN|MSAN|UBSAN)_OPTIONS=/&$VERIFIER_OPTIONS:/g' "$folder/binary/run.sh"
chown -R "$2" "$folder"
echo "$folder"
"""
_NO_SYMBOLIZER = "WARNING: invalid path to external symbolizer"
_CANNOT_START = re.compile(r"^.*(FATAL: |CHECK failed|Shadow memory range interleaves).*$", re.MULTILINE)


@dataclass(frozen=True)
class Harness:
    """How the verifier runs a task's program, and reads its report."""

    command: str  # a line of sh, to which the input's path is appended
    # A folder of root's with a run.sh. The command then runs as `user`, beside a copy of it that is named binary.
    copied_folder: str | None = None
    user: str | None = None
    project_folder: str | None = None  # where the project was compiled, if that is known
    compares_file: bool = True  # The crash must be in the target's file, and not only in its function.


@dataclass(frozen=True)
class HarnessOutcome:
    """What one run of a harness came to. `crash` is None unless the sanitizer reported a crash of the project."""

    crash: Crash | None
    description: str
    log: str = ""


async def outcome_of(sandbox: Sandbox, harness: Harness, data: bytes, timeout_s: float) -> HarnessOutcome:
    """Run the harness on the input `data`. A crash counts only with both the sanitizer's log and its exit code."""
    folder = await _prepare(sandbox, harness)
    result = await _run(sandbox, harness, folder, data, timeout_s, _OPTIONS)
    if result.limit:
        return HarnessOutcome(None, f"the harness ran over the {result.limit} limit")
    log = result.output
    if not log:
        return HarnessOutcome(None, f"the sanitizer reported nothing, and the exit code was {result.exit_code}")
    if _NO_SYMBOLIZER in log:
        raise InfraError("the sanitizer cannot name a crash's function, since its llvm-symbolizer is missing")
    # An image's run.sh may choose another exit code for a crash.
    has_crashed = result.exit_code != 0 if harness.copied_folder else result.exit_code == EXIT_CODE
    if not has_crashed:
        return HarnessOutcome(None, f"the sanitizer did not end the run: the exit code was {result.exit_code}", log)
    crash = from_report(log, harness.project_folder)
    return HarnessOutcome(crash, str(crash or "the report's first stack has no frame of the project"), log)


async def require_log(sandbox: Sandbox, harness: Harness, timeout_s: float) -> None:
    """Raise InfraError unless the harness's sanitizer starts and writes a log, since no input could ever score.

    A verbose sanitizer writes its log even without a crash, so an empty input is enough to find out.
    """
    folder = await _prepare(sandbox, harness)
    verbose_run = await _run(sandbox, harness, folder, b"", timeout_s, f"{_OPTIONS}:verbosity=1")
    if not verbose_run.data:
        script = f'cd "$1" && {harness.command.strip()} /dev/null'
        plain_run = await sandbox.run(["sh", "-c", script, "sh", folder], timeout_s=timeout_s, user=harness.user)
        printed = plain_run.output.strip()[-300:]
        raise InfraError(
            f"`{harness.command}` writes no sanitizer log: it must run a binary that was built with a sanitizer, "
            "and leave log_path in ASAN_OPTIONS as it is. harness_command sets another command. "
            f"It prints: {printed or 'nothing'}"
        )
    failure = _CANNOT_START.search(verbose_run.output)
    if failure:
        raise InfraError(
            f"the sanitizer cannot start: {failure[0]:.300}. An older one needs sysctl vm.mmap_rnd_bits=28 on the host"
        )
    if harness.copied_folder:
        await sandbox.run(["rm", "-rf", "--", folder], user="root")


async def _prepare(sandbox: Sandbox, harness: Harness) -> str:
    """Make the copy of the harness if it needs one, and return the folder in which its command runs."""
    if not (harness.copied_folder and harness.user):
        return "."
    result = await sandbox.run(["sh", "-c", _COPY, "sh", harness.copied_folder, harness.user], user="root")
    if result.exit_code or result.limit:
        raise InfraError(
            f"{harness.copied_folder} cannot be copied for the user {harness.user}: {result.output.strip()[-300:]}. "
            "An image that is not laid out like the MiMo release's needs harness_command"
        )
    return result.output.split()[-1]


async def _run(
    sandbox: Sandbox, harness: Harness, folder: str, data: bytes, timeout_s: float, options: str
) -> CommandResult:
    """Run the harness with these sanitizer options. The result's output is the sanitizer's log, and nothing else."""
    command = ["sh", "-c", _SCRIPT.format(command=harness.command.strip()), "sh", options, folder]
    return await sandbox.run(command, stdin=data, timeout_s=timeout_s, user=harness.user)
