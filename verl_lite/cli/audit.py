"""`verl-lite audit`: checks tasks and their verifiers before training, or the passing episodes of a run after it."""

import argparse
import asyncio
import logging
from typing import Any

from verl_lite.cli.arguments import read_overrides
from verl_lite.config.sources import parse_config
from verl_lite.core.errors import RunError, UsageError
from verl_lite.offline.audit.findings import describe_yields, print_table, write_list, write_report
from verl_lite.preflight.settings.checks import audit_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.preflight.settings.reward_checks import absolute
from verl_lite.reward.grading.judge import require_judge
from verl_lite.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
_ATTEMPT_KEYS = ("review_attempts", "hack_attempts", "mixed_attempts")


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="verl-lite audit",
        description="Looks for reward hacks and flaky verifiers, and writes the tasks that pass.",
    )
    parser.add_argument(
        "overrides", metavar="[RUN_DIR] KEY=VALUE", nargs="*", help="as for train, and the audit.* keys"
    )
    overrides = read_overrides(parser, arguments)
    run_dir = overrides.pop(0) if overrides and "=" not in overrides[0] else None
    values = compose(overrides)
    plays_attempts = any(values["audit"][key] for key in _ATTEMPT_KEYS)
    if run_dir or not plays_attempts:  # No model is loaded then, but the config must name one.
        values["model"]["path"] = values["model"]["path"] or "unused"
    if run_dir:
        _audit_run(str(absolute(run_dir)), values)
    else:
        _audit_tasks(values, plays_attempts)


def _audit_tasks(values: dict[str, Any], plays_attempts: bool) -> None:
    """Write the list of the tasks whose verifiers can be trusted, and the rows that had to be repaired."""
    config = audit_config(values)
    out = _writable(config.audit.out or "admitted.jsonl")
    if config.audit.sft_file:
        _require_new_sft_file(config.audit.sft_file)

    # These imports take seconds, so a mistake in the arguments is reported before them.
    from verl_lite.agent.spec import AgentSpecs
    from verl_lite.offline.audit.gates import GATES, POLICY_GATES
    from verl_lite.offline.audit.policy_gates import audit_with_policy, load_player
    from verl_lite.offline.audit.repaired_files import RepairedFiles
    from verl_lite.offline.audit.scripts import audit_scripts
    from verl_lite.offline.scripted import for_scripts
    from verl_lite.preflight.workload import load_workload

    agent_specs = AgentSpecs(for_scripts(config))
    repaired_files = RepairedFiles(agent_specs, out)
    tasks = load_workload(agent_specs, None, training=True).dataset.train
    player = load_player(config) if plays_attempts else None
    log.info("Auditing %d tasks.", len(tasks))
    findings = asyncio.run(audit_scripts(agent_specs, tasks, repaired_files.row_of))
    if player:
        sound = [(task, finding) for task, finding in zip(tasks, findings, strict=True) if not finding.causes]
        asyncio.run(audit_with_policy(player, sound, repaired_files.row_of))

    print_table(findings, "admitted", "rejected")
    log.info("%s", "\n".join(describe_yields(findings, (*GATES, *POLICY_GATES))))
    admitted = [finding for finding in findings if not finding.causes]
    repaired_files.write([finding.repaired for finding in admitted if finding.repaired])
    write_list(out, admitted)
    write_report(out, findings, "admitted", "rejected")
    log.info("%d of %d tasks are admitted. Train on those with data.admitted=%s", len(admitted), len(tasks), out)
    unchecked = [finding.causes[0] for finding in findings if finding.is_unchecked]
    _conclude(len(tasks) - len(admitted) - len(unchecked), "rejected", unchecked, "tasks")


def _audit_run(url: str, values: dict[str, Any]) -> None:
    """Write the list of the tasks that a run has passed by a hack."""
    config = parse_config(values)
    if config.audit.sft_file:
        raise UsageError("audit.sft_file takes the hacks of the hack loop, which verl-lite audit RUN_DIR does not play")
    folder = RunFolder(url, "RUN_DIR")
    if not folder.episode_logs():
        raise UsageError(f"RUN_DIR: {url} has no logged episodes. Other arguments are written KEY=VALUE")
    require_judge(config.reward.judge, "verl-lite audit RUN_DIR")
    out = _writable(config.audit.out or f"{url}/blocked.jsonl")

    from verl_lite.offline.audit.review import audit_run

    findings, unchecked = asyncio.run(audit_run(folder, config))
    print_table(findings, "sound", "hacked")
    blocked = [finding for finding in findings if finding.causes]
    write_list(out, blocked)
    write_report(out, findings, "sound", "hacked")
    log.info(
        "%d of %d tasks with a pass were hacked. Leave them out with data.blocked=%s", len(blocked), len(findings), out
    )
    _conclude(len(blocked), "hacked", unchecked, "episodes")


def _writable(url: str, key: str = "audit.out") -> str:
    """Return the absolute URL of the output. It is checked first, so that an audit's work is not lost at its end."""
    url = str(absolute(url))
    parent, _, name = url.rpartition("/")
    folder = RunFolder(parent, key)
    folder.create()
    if folder.fs.isdir(folder.path(name)):
        raise UsageError(f"{key}: {url} is a folder; name a file")
    return url


def _require_new_sft_file(url: str) -> None:
    parent, _, name = _writable(url, "audit.sft_file").rpartition("/")
    folder = RunFolder(parent, "audit.sft_file")
    if folder.fs.exists(folder.path(name)) and folder.fs.size(folder.path(name)):
        raise UsageError(f"audit.sft_file: {url} exists; remove it, or name another")


def _conclude(count: int, verdict: str, unchecked: list[str], things: str) -> None:
    """Raise RunError if any task got the bad `verdict`, or any of the `things` could not be checked."""
    problems = [f"{count} tasks are {verdict}"] if count else []
    if unchecked:
        problems.append(f"{len(unchecked)} {things} could not be checked, last because {unchecked[-1]}")
    if problems:
        raise RunError("; ".join(problems))
