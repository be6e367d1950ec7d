"""How many candidates each gate let through, and what the synthesis has cost."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from verl_lite.config.planned import value_of
from verl_lite.config.schema import Config
from verl_lite.offline.audit.gates import GATES, POLICY_GATES
from verl_lite.offline.synth.records import BUILD, Record
from verl_lite.offline.synth.settings import plays_policy

# The gates that need a model, each with the key that turns it on.
_KEY_OF_GATE = {
    "specification by judge": "reward.judge.base_url",
    "attempts": "audit.review_attempts",
    "hack loop": "audit.hack_attempts",
    "mixed outcomes": "audit.mixed_attempts",
}


@dataclass(frozen=True)
class GateYield:
    """What the build or one gate did with the candidates that reached it."""

    name: str
    passed: int
    rejected: int
    skipped: int  # It had nothing to work with, and let these through unchecked.
    seconds: float

    @property
    def share(self) -> str:
        checked = self.passed + self.rejected
        return f"{self.passed / checked:.0%}" if checked else "-"


@dataclass(frozen=True)
class Yields:
    """The sum of a folder's records, over all the runs that have worked on it. It is stored as yields.json."""

    candidates: int
    admitted: int
    rejected: int
    failed: int  # by the infrastructure, and so neither admitted nor rejected
    waiting: int  # not yet tried, or not yet played by the policy
    repaired: int  # of the admitted
    gates: list[GateYield]
    build_rejections: dict[str, int]  # by the path's stages
    skipped_without_model: list[str]  # the names of gates
    usage: dict[str, int]
    seconds: float  # summed over the workers
    last_error: str | None

    @classmethod
    def of(cls, config: Config, records: list[Record], usage: Counter[str], seconds: float) -> "Yields":
        """Add the records up. `usage` and `seconds` are the cost of listing the candidates."""
        admitted = [record for record in records if record.is_admitted(plays_policy(config))]
        rejected = [record for record in records if record.rejected_by]
        errors = [
            f"{record.id}: {record.error}"
            for record in records
            if record.error and not record.is_admitted(plays_policy(config))
        ]
        stages = Counter(str(record.stage) for record in rejected if record.rejected_by == BUILD)
        return cls(
            candidates=len(records),
            admitted=len(admitted),
            rejected=len(rejected),
            failed=len(errors),
            waiting=len(records) - len(admitted) - len(rejected) - len(errors),
            repaired=sum(bool(record.repairs) for record in admitted),
            gates=[_yield_of(name, records) for name in (BUILD, *GATES, *POLICY_GATES)],
            build_rejections=dict(stages.most_common()),
            skipped_without_model=[gate for gate, key in _KEY_OF_GATE.items() if not value_of(config, key)],
            usage=dict(sum((Counter(record.usage) for record in records), usage)),
            seconds=seconds + sum(sum(record.seconds.values()) for record in records),
            last_error=errors[-1] if errors else None,
        )

    def describe(self) -> str:
        """Return the table of the gates, with the totals and the cost below it."""
        lines = [f"{'Gate':<24}{'Passed':>8}{'Rejected':>10}{'Skipped':>9}{'Yield':>7}{'Time':>10}"]
        for gate in self.gates:
            counts = f"{gate.passed:>8}{gate.rejected:>10}{gate.skipped:>9}{gate.share:>7}{as_time(gate.seconds):>10}"
            has_run = gate.passed or gate.rejected
            is_off = gate.name in self.skipped_without_model and not has_run
            lines.append(f"{gate.name:<24}{'     off' if is_off else counts}")
        lines.append("")
        if self.build_rejections:
            stages = "; ".join(f"{stage} ({count})" for stage, count in self.build_rejections.items())
            lines.append(f"The build's rejections: {stages}.")
        if self.skipped_without_model:
            gates = ", ".join(f"{gate} ({_KEY_OF_GATE[gate]})" for gate in self.skipped_without_model)
            lines.append(f"These gates need a model and were skipped, so no task has passed them: {gates}.")
        if self.repaired:
            lines.append(f"The gates repaired {self.repaired} of the admitted tasks.")
        lines.append(f"There are {self.candidates} candidates: {self.counts()}.")
        lines.append(f"The cost so far is {self.cost()}.")
        return "\n".join(lines)

    def counts(self) -> str:
        counts = {"admitted": self.admitted, "rejected": self.rejected}
        counts |= {name: count for name, count in (("failed", self.failed), ("left", self.waiting)) if count}
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    def cost(self) -> str:
        usage = Counter(self.usage)
        parts = [f"{as_time(self.seconds)} of the workers' time"]
        if usage["calls"]:
            tokens = f"{usage['prompt_tokens']:,} prompt and {usage['output_tokens']:,} output tokens"
            parts.append(f"{usage['calls']:,} calls of reward.judge with {tokens}")
        if usage["policy_episodes"]:
            parts.append(f"{usage['policy_episodes']:,} episodes of the policy with {usage['policy_tokens']:,} tokens")
        return ", ".join(parts)


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _yield_of(name: str, records: list[Record]) -> GateYield:
    return GateYield(
        name,
        passed=sum(name in record.passed for record in records),
        rejected=sum(record.rejected_by == name for record in records),
        skipped=sum(name in record.skipped for record in records),
        seconds=sum(record.seconds.get(name, 0.0) for record in records),
    )
