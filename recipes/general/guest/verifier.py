"""The built-in verifier. It scores a rubric, and writes the reward's files as a task's own run_verify.py would.

It reads its job from stdin as JSON. With the argument `check`, it only finds out whether the rubric can be scored.
"""

from __future__ import annotations

import json
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .work import Work

Json = dict[str, Any]
SYSTEM = Path("/work/system")


def load_rules(job: Json) -> dict[str, Callable[..., object]]:
    """Return the function of each `rule` item by the item's id."""
    module = sys.modules["rules"] = types.ModuleType("rules")
    exec(compile(job["check_code"], "the rules", "exec"), vars(module))
    return {item["id"]: getattr(module, item["fn"]) for item in job["items"] if item["method"] == "rule"}


def protected_change(job: Json, before: Work, after: Work) -> str | None:
    """Return which protected table or file the episode has changed, or None if it has changed none."""
    if job["protected_tables"]:
        first_tables = before.tables()
        last_tables = after.tables()
        for name in job["protected_tables"]:
            if name not in first_tables:
                raise ValueError(f"the protected table {name} does not exist")
            if last_tables.get(name) != first_tables[name]:
                return f"the table {name} was changed"
    for path in job["protected_files"]:
        if path not in after.paths or after.data(path) != before.data(path):
            return f"the file {path} was changed"
    return None


def failed_rules(job: Json, rules: dict[str, Callable[..., object]], work: Work) -> dict[str, str]:
    """Return the error of each `rule` item that is not met, by its id. It is "" if the rule only returned False."""
    failures = {}
    for item in job["items"]:
        if item["method"] != "rule":
            continue
        try:
            if not is_met(rules[item["id"]](work, **item["arguments"])):
                failures[item["id"]] = ""
        except (Exception, SystemExit) as error:
            failures[item["id"]] = f"{type(error).__name__}: {error}"
    return failures


def is_met(result: object) -> bool:
    """Read what a rule returned. {"score": 0} and (False, "why") are true to Python, and must not pass for that."""
    if isinstance(result, dict) and "score" in result:
        return bool(result["score"] >= 1)
    if isinstance(result, tuple) and result and isinstance(result[0], bool):
        return result[0]
    return bool(result)


def failed_questions(job: Json, before: Work, after: Work) -> dict[str, str]:
    """Return the judge's reason for each `llm` item that is not met, by its id."""
    import urllib.request  # These are slow to import, and a rubric of rules has no use for them.

    from .evidence import evidence

    items = [item for item in job["items"] if item["method"] == "llm"]
    questions = {item["id"]: question_of(item) for item in items}
    named_files = {path for item in items for path in item["files"]}
    material = evidence(before, after, named_files, job["max_judge_chars"])
    body = json.dumps({"task": job["instruction"], "questions": questions, **material}).encode()
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"{os.environ['GA_JUDGE_URL']}/rubric", body) as response:
        return dict(json.load(response))


def question_of(item: Json) -> str:
    return f"{item['question']} It is met if: {item['pass_anchor']}" if item["pass_anchor"] else str(item["question"])


def score_of(items: list[Json], failures: dict[str, str]) -> float:
    """Return the weighted share of the items that are met, or 0 if a gate is not."""
    failed = [item for item in items if item["id"] in failures]
    if any(item["gate"] for item in failed):
        return 0.0
    return float(1 - sum(item["weight"] for item in failed) / sum(item["weight"] for item in items))


def verify(job: Json, before: Work, after: Work) -> tuple[float, list[Json]]:
    """Return the score, and the items that are not met."""
    change = protected_change(job, before, after)
    if change:
        return 0.0, [{"id": "protected", "passed": False, "gate": True, "message": change}]
    items = job["items"]
    failures = failed_rules(job, load_rules(job), after)
    score = score_of(items, failures)
    # The judge can only lower the score, so it is not asked about an episode that already ends at 0.
    can_still_score = score == 1 if job["binarise"] else score > 0
    if can_still_score and any(item["method"] == "llm" for item in items):
        failures |= failed_questions(job, before, after)
    results = [
        {"id": item["id"], "passed": False, "gate": item["gate"], "message": failures[item["id"]]}
        for item in items
        if item["id"] in failures
    ]
    return score_of(items, failures), results


def main(only_checks: bool) -> None:
    job = json.load(sys.stdin)
    before = Work(Path(job["first_state"], "workspace"), Path(job["first_state"], "system"))
    if only_checks:
        load_rules(job)
        protected_change(job, before, before)
        return
    score, results = verify(job, before, after=Work(Path(job["workspace"]), SYSTEM))
    Path(job["reward_detail_file"]).write_text(json.dumps({"results": results}))
    Path(job["reward_file"]).write_text(json.dumps({"reward": score}))


if __name__ == "__main__":
    main(only_checks=sys.argv[1:] == ["check"])
