"""What is known of one candidate. The output folder keeps a file of this for each, and all else follows from those."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from verl_lite.core.redaction.known import SECRETS
from verl_lite.offline.audit.gates import GateReport
from verl_lite.offline.synth.protocol import Row

BUILD = "build"  # It stands beside the names of the gates.
# A candidate is "checked" by the gates that need no policy, and then "played" by those that do.
Step = Literal["listed", "built", "checked", "played"]


@dataclass(frozen=True)
class Record:
    """How far a candidate has come, and at what cost. With an `error`, the next run goes on from `step`."""

    id: str
    step: Step = "listed"  # the last that it has finished
    row: Row | None = None
    passed: list[str] = field(default_factory=list)  # BUILD and the names of gates
    skipped: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    rejected_by: str | None = None  # BUILD or the name of a gate
    stage: str | None = None  # the path's few words for a failed build, or else the gate's name
    reason: str = ""
    error: str | None = None  # why the infrastructure failed on it
    usage: dict[str, int] = field(default_factory=dict)  # the calls and tokens of models
    seconds: dict[str, float] = field(default_factory=dict)  # by BUILD and the names of gates

    @property
    def needs_worker(self) -> bool:
        return self.step in ("listed", "built") and not self.rejected_by

    @property
    def needs_policy(self) -> bool:
        """Whether it is ready for the gates that play the policy, and has not met them."""
        return self.step == "checked" and not self.rejected_by

    @property
    def has_passed_worker(self) -> bool:
        """Whether it has passed the gates that need no policy, whatever became of it afterwards."""
        return self.needs_policy or self.step == "played"

    def is_admitted(self, plays_policy: bool) -> bool:
        return self.step == ("played" if plays_policy else "checked") and not self.rejected_by

    def built(self, row: Row) -> "Record":
        return replace(self, step="built", row=row, passed=[BUILD], error=None)

    def unbuildable(self, stage: str, reason: str) -> "Record":
        return replace(self, rejected_by=BUILD, stage=stage, reason=SECRETS.redact_message(reason), error=None)

    def failed(self, error: str) -> "Record":
        return replace(self, error=SECRETS.redact_message(error))

    def after_gates(self, report: GateReport, step: Step) -> "Record":
        """Return the record with the verdict of some gates. If the infrastructure failed, only their cost is added."""
        record = self.charged(report.usage, report.seconds)
        if report.error:
            return record.failed(report.error)
        return replace(
            record,
            step=step,
            row=report.row,
            passed=[*self.passed, *report.passed],
            skipped=[*self.skipped, *report.skipped],
            repairs=[*self.repairs, *map(SECRETS.redact_message, report.repairs)],
            rejected_by=report.rejected_by,
            stage=report.rejected_by,
            reason=SECRETS.redact_message(report.reason),
            error=None,
        )

    def charged(self, usage: Counter[str], seconds: dict[str, float]) -> "Record":
        """Return the record with a further cost."""
        added_seconds = {name: self.seconds.get(name, 0.0) + more for name, more in seconds.items()}
        return replace(self, usage=dict(Counter(self.usage) + usage), seconds=self.seconds | added_seconds)

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
