"""Checks each node before weights load: its installation, its resources, and the folders that all must share."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from verl_lite.cluster import survey
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.survey import NodeSurvey
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.rollout.protocol import EngineName
from verl_lite.storage.run_folder import RunFolder

_STORE_TIMEOUT_S = 60.0
_JOB_FOLDER = "/runtime_resources/working_dir_files/"
_UNSHARED = "cannot use {} ({}), which must be on a shared file system, or a URL such as s3://BUCKET/NAME"
_MAX_NODES_LISTED = 4


def check_nodes(config: Config, placement: Placement, engine: EngineName, folder: RunFolder) -> None:
    """Raise a UsageError with a line for each node that could not do its share of the run."""
    refuse_job_folder(folder)
    if placement.is_local:
        visible_gpus = survey.visible_gpus() if placement.gpus_per_node else None
        faults_of_nodes = [list(_missing_gpus(placement, visible_gpus))]
    else:
        faults_of_nodes = _survey_nodes(config, placement, engine, folder)

    lines = [
        f"the node {address} {'; it '.join(faults)}"
        for address, faults in zip(placement.addresses, faults_of_nodes, strict=True)
        if faults
    ]
    if len(lines) > _MAX_NODES_LISTED:
        lines = [*lines[:_MAX_NODES_LISTED], f"and {len(lines) - _MAX_NODES_LISTED} more"]
    if lines:
        raise UsageError("\n".join(lines))


def refuse_job_folder(folder: RunFolder) -> None:
    """Raise UsageError if the folder would not outlast the Ray job that this process is."""
    if _JOB_FOLDER in f"{folder.url}/":
        raise UsageError(
            f"{folder.key}: {folder.url} is in the job's working directory, which Ray deletes when the job ends. "
            "Give a place outside it"
        )


def _survey_nodes(config: Config, placement: Placement, engine: EngineName, folder: RunFolder) -> list[list[str]]:
    """Return the faults of each node, as phrases that follow "the node ADDRESS"."""
    shared_folders = {"trainer.run_dir": folder}
    if config.mixer.replay_dir:
        shared_folders["mixer.replay_dir"] = RunFolder(config.mixer.replay_dir, "mixer.replay_dir")
    key_of_model = _local_models(config)
    on_gpu = placement.gpus_per_node > 0
    timeout_s = min(_STORE_TIMEOUT_S, config.trainer.stall_timeout_s / 4)

    setting_of_marker = {}
    with contextlib.ExitStack() as stack:
        for key, shared_folder in shared_folders.items():
            marker = stack.enter_context(_marker_file(shared_folder, key, timeout_s))
            setting_of_marker[marker] = f"{key}={shared_folder.url}"
        surveys = placement.on_every_node(survey.survey, list(key_of_model), list(setting_of_marker), on_gpu, timeout_s)

    driver_versions = survey.versions()
    driver_digests = survey.source_digests()
    if engine != "vllm":
        driver_versions.pop("vllm", None)

    def faults_of(node: NodeSurvey) -> Iterator[str]:
        yield from _installation_differences(node, driver_versions, driver_digests)
        yield from _missing_gpus(placement, node.gpus)
        for path in node.missing_folders:
            yield f"has no folder {path} ({key_of_model[path]})"
        for marker, cause in node.marker_errors.items():
            yield _UNSHARED.format(setting_of_marker[marker], cause)

    return [list(faults_of(node)) for node in surveys]


def _local_models(config: Config) -> dict[str, str]:
    """Return the folder of each model that is given by an absolute path, with the key that names it."""
    key_of_model = {reward.model.path: "reward.model.path" for reward in config.rewards}
    key_of_model[config.model.path] = "model.path"
    key_of_model[config.model.lora_adapter_path] = "model.lora_adapter_path"
    for teacher in config.teachers:
        key_of_model[teacher] = "distill.teacher"
    key_of_model[config.critic.model.path] = "critic.model.path"
    key_of_model[config.rollout.speculative.draft_path] = "rollout.speculative.draft_path"
    return {path: key for path, key in key_of_model.items() if path and os.path.isabs(path)}


def _installation_differences(
    node: NodeSurvey, driver_versions: dict[str, str], driver_digests: dict[str, str]
) -> Iterator[str]:
    changed = sorted(name for name, digest in driver_digests.items() if node.source_digests.get(name) != digest)
    if not node.source_digests:
        yield f"has no verl_lite in {node.python}"
    elif changed:
        yield f"has another version of verl_lite than the driver: {len(changed)} file(s) differ, such as {changed[0]}"
    for name, driver_version in driver_versions.items():
        node_version = node.versions.get(name)
        if node_version != driver_version:
            installed = f"{name} {node_version}" if node_version else f"no {name}"
            yield f"has {installed}, and the driver has {driver_version}"


def _missing_gpus(placement: Placement, visible_gpus: int | None) -> Iterator[str]:
    if visible_gpus is not None and visible_gpus < placement.gpus_per_node:
        yield f"shows {visible_gpus} GPUs in nvidia-smi, and Ray gave the run {placement.gpus_per_node} there"


@contextlib.contextmanager
def _marker_file(folder: RunFolder, key: str, timeout_s: float) -> Iterator[str]:
    """Write a file for the nodes to look for, and yield its URL. Its name is new, so no cache can know about it."""
    name = f".node-check-{secrets.token_hex(8)}"
    try:
        survey.call_within(timeout_s, folder.fs.pipe_file, folder.path(name), name.encode())
    except Exception as error:  # Each file system has its own exceptions.
        raise UsageError(f"{key}: cannot write to {folder.url}: {type(error).__name__}: {error}") from error
    try:
        yield f"{folder.url}/{name}"
    finally:
        with contextlib.suppress(Exception):
            survey.call_within(timeout_s, folder.fs.rm_file, folder.path(name))
