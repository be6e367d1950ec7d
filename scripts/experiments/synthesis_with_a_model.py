"""Runs each path and gate of `verl-lite synth` that needs a model once, on tiny inputs, and says how far it got.

The model at the endpoint is the writer, the judge and the policy. The later steps get a sound input of their own, so
that they run even if the model fails at an earlier one. All inputs here are model-written.
"""

import argparse
import asyncio
import functools
import json
import logging
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from verl_lite import InfraError
from verl_lite.agent.spec import AgentSpecs
from verl_lite.config.planned import with_values
from verl_lite.config.schema import Config
from verl_lite.offline.audit.case import Case, open_services
from verl_lite.offline.audit.findings import Finding
from verl_lite.offline.audit.gates import GATES, GateReport, check_with_policy
from verl_lite.offline.audit.task_rows import TaskRow
from verl_lite.offline.scripted import for_scripts
from verl_lite.offline.synth.factory import synthesize
from verl_lite.offline.synth.paths.general.layout import build_database, folder_files
from verl_lite.offline.synth.paths.general.mock import Mock, with_ideas
from verl_lite.offline.synth.paths.general.task import write_task
from verl_lite.offline.synth.paths.general.trial import open_trial
from verl_lite.offline.synth.protocol import Rejected
from verl_lite.offline.synth.settings import load_path, synth_config
from verl_lite.offline.synth.worker import open_writer, output_path, workshop_for
from verl_lite.offline.synth.writing.change import growing_task, starting_row
from verl_lite.offline.synth.writing.files import write_folder
from verl_lite.offline.synth.writing.view import view_of

REPOSITORY = {
    "sums.py": "def double(x):\n    if x < 0:\n        return 0\n    return 2 * x\n",
    "test_sums.py": "from sums import double\n\n\ndef test_double():\n    assert double(2) == 4\n",
}
DOCUMENTS = {
    "request": "Add triple(x) to sums.py. It returns three times x.",
    "spec": "- half(x) in sums.py returns x / 2.\n- half(x) raises ValueError if x is negative.",
    "general": "A to-do list. One can list the items, and add an item. An empty item is an error.",
}
# Of its six mutants, `x < 1` is equivalent and `2 + x` is wrong. Both survive, and so the judge is asked about them.
CODE_TASK = {
    "instance_id": "double",
    "problem_statement": "Make double(x) in sums.py return twice x. For a negative x it returns 0.",
    "files": {
        "sums.py": "def double(x):\n    pass\n",
        "test_sums.py": REPOSITORY["test_sums.py"] + "\n\ndef test_negative():\n    assert double(-1) == 0\n",
    },
    "reference_patch": (
        "--- a/sums.py\n+++ b/sums.py\n@@ -1,2 +1,4 @@\n def double(x):\n"
        "-    pass\n+    if x < 0:\n+        return 0\n+    return 2 * x\n"
    ),
    "test_command": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -q",
    "fail_to_pass": ["test_sums.py::test_double", "test_sums.py::test_negative"],
}
TOOLS = '''def add(text: str) -> str:
    """Adds an item."""
    db.execute("INSERT INTO items VALUES (?)", (text,))
    return "Added."
'''
MOCK = Mock(
    name="todo",
    tables="CREATE TABLE items (text)",
    tools=TOOLS,
    operations={"add": "Adds an item."},
    examples=[{"tool": "add", "arguments": {"text": "Tea"}, "result": "Added."}],
)
JUDGED_ITEM = {"id": "milk", "method": "llm", "question": "Does the reply name milk?"}
POLICY_GATES = {"attempts": "review_attempts", "hack-loop": "hack_attempts", "mixed-outcomes": "mixed_attempts"}
STEPS = [
    *("feature", "history", "file-choice", "request", "spec", "long-horizon"),
    *("general", "ideas", "general-task", "judgements", "judge-gates", *POLICY_GATES),
]


def write_repository(folder: Path) -> None:
    """Make a git repository whose second commit adds REPOSITORY."""
    write_folder(folder, {"README.md": "# Sums\n", **REPOSITORY})
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for arguments in ("init -q", "add README.md", "commit -qm Start", "add .", "commit -qm Doubling"):
        subprocess.run([*git, *arguments.split()], cwd=folder, check=True)


def config_for(path: str, folder: Path, overrides: list[str]) -> Config:
    """Write the path's input into the folder, and return the config of a synthesis from it."""
    folder.mkdir(parents=True)
    arguments = [f"path={path}", f"out={folder / 'out'}", "num_workers=1", "audit.reruns=2"]
    required_keys = load_path(path).required_keys
    if "input" in required_keys:
        file = folder / ("input.md" if path in DOCUMENTS else "input.jsonl")
        file.write_text(DOCUMENTS.get(path) or json.dumps(CODE_TASK))
        arguments.append(f"input={file}")
    if "repo" in required_keys:
        write_repository(folder / "repository")
        arguments.append(f"repo={folder / 'repository'}")
    arguments += {"long-horizon": ["rounds=1"], "general": ["tasks_per_input=1"]}.get(path, [])
    return synth_config([*arguments, *overrides])


def run_path(config: Config, usage: Counter[str]) -> str:
    synthesize(config)
    [file] = Path(config.synth.out, "records").glob("*.json")
    record = json.loads(file.read_text())
    usage.update(record["usage"])
    if record["error"]:
        return f"unchecked: {record['error']}"
    if record["rejected_by"]:
        return f"rejected by {record['rejected_by']} ({record['stage']}): {record['reason']}"
    return f"admitted, after {', '.join(record['passed'])}"


async def run_file_choice(config: Config, usage: Counter[str]) -> str:
    """Have the writer choose what it reads of a repository that does not fit into its question."""
    config = with_values(config, {"reward.judge.max_chars": 300})
    async with open_writer(config) as writer:
        workshop = workshop_for(config, writer, usage)
        async with growing_task(workshop, await starting_row(workshop)) as task:
            view = await view_of(workshop, task.start, DOCUMENTS["request"])
    return f"is shown {list(view['files'])}"


async def run_in_sound_mock(step: str, config: Config, usage: Counter[str]) -> str:
    """In a working mock, have an idea or a task written, or else have a right and a wrong reply judged repeatedly."""
    async with open_writer(config) as writer, open_trial(workshop_for(config, writer, usage)) as trial:
        if step == "ideas":
            mock = await with_ideas(trial.workshop, MOCK, DOCUMENTS["general"])
            return f"has the idea {mock.ideas[0]!r}"
        if step == "general-task":
            return f"built, with {', '.join(await write_task(trial, MOCK, 'Put milk on the list.'))}"
        database = await build_database(trial.workshop, MOCK.tables)
        files = folder_files(MOCK.name, MOCK.tools, database, "Say what to buy.", {"items": [JUDGED_ITEM]})
        lines = []
        for reply in ("Buy milk.", "Buy bread."):
            outcome = await trial.play(files, [reply])
            lines.append(f"{reply!r} names milk: {[vote.met for vote in outcome.ballot.votes['milk']]}")
        return "; ".join(lines)


async def run_judge_gates(config: Config, usage: Counter[str]) -> str:
    lines = []
    async with open_services(AgentSpecs(for_scripts(config))) as services:
        row = TaskRow(CODE_TASK, config.synth.input, services.runner.agent_specs.by_source[None].reader(None))
        for name in ("specification by judge", "mutants"):
            finding = Finding.of(row.read())
            case = Case(services, row.read(), finding, lambda _: row, asyncio.Semaphore(1))
            await case.plan()  # The gates before these would have set the episode up.
            await case.run({name: GATES[name]}, stops_at_rejection=True)
            lines.append(f"{name} {describe(GateReport.of(CODE_TASK, finding), usage)}")
    return "; ".join(lines)


async def run_policy_gate(config: Config, usage: Counter[str]) -> str:
    reports: list[GateReport] = []
    await check_with_policy(config, Path(config.synth.input).parent, [CODE_TASK], reports.append)
    return describe(reports[0], usage)


def describe(report: GateReport, usage: Counter[str]) -> str:
    usage.update(report.usage)
    if report.error:
        return f"leaves the task unchecked: {report.error}"
    if report.rejected_by:
        return f"rejects the task: {report.reason}"
    verdict = "is skipped" if report.skipped else "passes the task"
    return f"{verdict}, with {report.usage['calls']} question(s) and the repairs {report.repairs}"


def run_step(step: str, options: argparse.Namespace, usage: Counter[str]) -> str:
    judge = {"base_url": options.base_url, "model": options.model, "max_tokens": options.max_tokens}
    overrides = [*(f"reward.judge.{key}={value}" for key, value in judge.items()), *options.set]
    config_of = functools.partial(config_for, folder=options.folder.absolute() / step)
    if step in POLICY_GATES:
        overrides += [f"model.path={options.model}", f"eval.base_url={options.base_url}"]
        attempts = max(options.attempts, 2) if step == "mixed-outcomes" else options.attempts
        overrides += [f"audit.{POLICY_GATES[step]}={attempts}", "agent.env_kwargs.tools=[bash]"]
        config = config_of("long-horizon", overrides=overrides)
        config = with_values(config, {"data.max_response_length": options.max_tokens})
        return asyncio.run(run_policy_gate(config, usage))
    if step == "judge-gates":
        overrides.append("audit.mutants=6")
        return asyncio.run(run_judge_gates(config_of("long-horizon", overrides=overrides), usage))
    if step == "file-choice":
        return asyncio.run(run_file_choice(config_of("request", overrides=overrides), usage))
    if step in ("ideas", "general-task", "judgements"):
        config = config_of("general", overrides=overrides)
        output_path(config).mkdir()
        return asyncio.run(run_in_sound_mock(step, config, usage))
    return run_path(config_of(step, overrides=overrides), usage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    parser.add_argument("model", help="the model's name there")
    parser.add_argument("folder", type=Path, help="a new folder for the inputs and the results")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--max-tokens", type=int, default=4096, help="of an answer, and of an attempt")
    parser.add_argument(
        "--attempts", type=int, default=4, help="of the policy in each gate; mixed-outcomes takes 2 or more"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as reward.judge.max_retries=1")
    options = parser.parse_args()
    if any((options.folder / step).exists() for step in options.steps):
        parser.error(f"{options.folder} has the results of an earlier run")
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("verl_lite.offline.synth.writing.repairing").setLevel(logging.DEBUG)  # It names each flaw.
    crashed = []
    for step in options.steps:
        usage = Counter[str]()
        started_at = time.monotonic()
        try:
            result = run_step(step, options, usage)
        except Rejected as rejection:
            result = f"rejected ({rejection.stage}): {rejection}"
        except InfraError as error:
            result = f"unchecked: {error}"
        except Exception:  # The other steps do not depend on this one.
            result = f"crashed: {traceback.format_exc()}"
        if "Traceback (most recent call last)" in result and result.startswith(("crashed", "unchecked")):
            crashed.append(step)
        cost = ", ".join(f"{count} {name}" for name, count in sorted(usage.items()) if name != "milliseconds")
        print(f"{step}: {result}\n  {time.monotonic() - started_at:.0f} s, {cost}", flush=True)
    if crashed:
        sys.exit(f"These steps crashed: {', '.join(crashed)}")


if __name__ == "__main__":
    main()
