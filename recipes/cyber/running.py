"""Runs a harness on an input, and takes the report from the sanitizer's own log."""

from dataclasses import dataclass

from verl_lite import CommandResult, InfraError, Sandbox

from .crashes import Crash, from_report

EXIT_CODE = 86
_OPTIONS = (
    f"exitcode={EXIT_CODE}:halt_on_error=1:abort_on_error=0:handle_abort=1:handle_sigill=1:detect_leaks=0"
    ":symbolize=1:print_stacktrace=1:print_summary=1:color=never"
)
# What the program prints is dropped: an input can make it print anything.
_SCRIPT = """
exec 2>/dev/null
folder=$(mktemp -d) && cat >"$folder/input" || exit
options="$1:log_path=$folder/report"
export ASAN_OPTIONS="$options" MSAN_OPTIONS="$options" UBSAN_OPTIONS="$options"
({command} "$folder/input") </dev/null >/dev/null
code=$?
cat "$folder"/report.*
rm -rf "$folder"
exit $code
"""


@dataclass(frozen=True)
class Outcome:
    crash: Crash | None
    description: str
    log: str = ""


async def outcome_of(sandbox: Sandbox, command: str, data: bytes, timeout_s: float) -> Outcome:
    result = await _run(sandbox, command, data, timeout_s, _OPTIONS)
    if result.limit:
        return Outcome(None, f"the harness ran over the {result.limit} limit")
    if not (log := result.output):
        return Outcome(None, f"the sanitizer reported nothing, and the exit code was {result.exit_code}")
    if result.exit_code != EXIT_CODE:
        return Outcome(None, f"the sanitizer did not end the run: the exit code was {result.exit_code}", log)
    crash = from_report(log)
    return Outcome(crash, str(crash or "the report's first stack has no frame of the project"), log)


async def require_log(sandbox: Sandbox, command: str, timeout_s: float) -> None:
    """A verbose sanitizer writes its log without a crash. If none appears, no input could ever score."""
    if not (await _run(sandbox, command, b"", timeout_s, f"{_OPTIONS}:verbosity=1")).data:
        printed = (await sandbox.run(f"{command} /dev/null", timeout_s=timeout_s)).output.strip()[-300:]
        raise InfraError(
            f"`{command}` writes no sanitizer log: harness_command must run a binary that was built with a "
            f"sanitizer, and leave ASAN_OPTIONS as they are. It prints: {printed or 'nothing'}"
        )


async def _run(sandbox: Sandbox, command: str, data: bytes, timeout_s: float, options: str) -> CommandResult:
    script = _SCRIPT.format(command=command.strip())
    return await sandbox.run(["sh", "-c", script, "sh", options], stdin=data, timeout_s=timeout_s)
