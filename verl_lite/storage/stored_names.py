"""The names under which classes and their fields are stored.

The table is the file format, so the stored names in it and their order never change. To rename a field, write
`new_name=stored_name` in its place, as Episode does. A field that is added must have a default, which older files take.
"""

from dataclasses import dataclass
from typing import Any

from verl_lite.core import partial, trajectory
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.mixer import Pace
from verl_lite.schedule.state import SamplerState, SourceState
from verl_lite.storage.manifest import Manifest, Origin


@dataclass(frozen=True)
class StoredClass:
    """How one class is stored. `fields` maps the name of each field in the code to its name in files."""

    name: str
    fields: dict[str, str]


def _stored(name: str, fields: str) -> StoredClass:
    """Return an entry of the table. `fields` lists the fields in the order in which they are written."""
    stored_names = {}
    for field in fields.split():
        name_in_code, _, stored_name = field.partition("=")
        stored_names[name_in_code] = stored_name or name_in_code
    return StoredClass(name, stored_names)


STORED_CLASSES: dict[type, StoredClass] = {
    # The stored groups.
    trajectory.Candidates: _stored("Candidates", "ids counts"),
    trajectory.Sampled: _stored("Sampled", "logprobs versions candidates"),
    trajectory.ImageSpan: _stored("Shown", "image start end"),
    trajectory.Segment: _stored("Segment", "token_ids sampled flags penalty images request"),
    trajectory.Context: _stored("Context", "segments routes"),
    trajectory.Conversation: _stored("Conversation", "messages tools replies"),
    trajectory.Activity: _stored("Activity", "harness counts agent_output"),
    trajectory.Sequence: _stored(
        "Sequence",
        "messages contexts response response_length turns ending conversations activity score artifacts tool_rewards "
        "turn_rewards player game is_unfinished pass_score has_cut_turn",
    ),
    trajectory.Verdict: _stored("Verdict", "score status error extra artifacts traceback is_unfinished answer_id"),
    trajectory.Grade: _stored("Grade", "rubric quality hack judgement"),
    trajectory.PenaltyCounts: _stored("Faults", "flags masked_tokens shaped_tokens dropped_contexts"),
    trajectory.Episode: _stored(
        "Episode",
        "verdict response_length total_length turns ending oldest_version newest_version payload activity "
        "grade penalties=faults longest_context turn_rewards player game pass_score",
    ),
    trajectory.Draw: _stored("Draw", "id task_index source"),
    trajectory.Grading: _stored("Grading", "counts error seconds"),
    trajectory.Sample: _stored("Sample", "draw episodes rollout_s grading lowest_score greedy"),
    trajectory.Completion: _stored("Completion", "token_ids sampled reason routes"),
    partial.Turn: _stored("Turn", "prompt completion"),
    partial.Observation: _stored(
        "Observation", "text outcome images messages rewards done player conversation unfinished"
    ),
    partial.PartialEpisode: _stored("Draft", "turns observations snapshot seconds sequence verdict other_players"),
    partial.PartialGroup: _stored("Unfinished", "draw oldest_version tokens rollout_s payload"),
    # manifest.json, state.json and pass_rates.jsonl.
    Manifest: _stored("Manifest", "step origin sampler sizes lineage weights_id checksums format_version"),
    Origin: _stored(
        "Origin",
        "model_path trust_remote_code identity compute_dtype expert_format template_kwargs lora_rank "
        "lora_alpha has_plain_base load_in_4bit hidden_template_kwargs objective",
    ),
    SamplerState: _stored("SamplerState", "next_draw sources ledger tasks"),
    SourceState: _stored("SourceState", "next_draw pending position queued used carry surplus pace"),
    Pace: _stored("Pace", "groups acceptance seconds credit"),
    TaskRecord: _stored(
        "TaskRecord", "task_index source groups episodes passes latest_pass_rate streak equal_streak rest"
    ),
}
_BY_STORED_NAME = {stored.name: kind for kind, stored in STORED_CLASSES.items()}


def class_named(stored_name: str) -> type:
    """Return the class that files call by this name."""
    return _BY_STORED_NAME[stored_name]


def stored_fields(value: object) -> dict[str, Any]:
    """Return the fields of an object by their stored names. Nested objects are left as they are."""
    names = STORED_CLASSES[type(value)].fields
    return {stored_name: getattr(value, name) for name, stored_name in names.items()}


def from_stored_fields(kind: type, fields: dict[str, Any]) -> Any:
    """Undo `stored_fields`. Raises KeyError for a field that the class does not have."""
    names = {stored_name: name for name, stored_name in STORED_CLASSES[kind].fields.items()}
    return kind(**{names[stored_name]: value for stored_name, value in fields.items()})


def as_json_values(value: Any) -> Any:
    """Return an object as nested dicts and lists, with stored names for keys."""
    if type(value) in STORED_CLASSES:
        return as_json_values(stored_fields(value))
    if isinstance(value, dict):
        return {name: as_json_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_values(item) for item in value]
    return value
