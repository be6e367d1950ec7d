"""The checks of resources, which need no Ray where the run has only the driver's node."""

import os
from types import SimpleNamespace

import pytest

from tests.support.config import make_config
from verl_lite.cluster import survey
from verl_lite.cluster.nodes import check_nodes
from verl_lite.errors import UsageError
from verl_lite.observe.run_folder import RunFolder
from verl_lite.schedule.layout import plan_layout


def check(folder, gpus=0):
    config = make_config({"model.path": str(folder)})
    placement = SimpleNamespace(layout=plan_layout(config, [gpus]), is_local=True, addresses=["10.0.0.1"])
    check_nodes(config, placement, "torch", RunFolder(str(folder)))


def test_rank_0_needs_memory_for_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "memory", lambda: 2**30)
    (weights := tmp_path / "model.safetensors").touch()
    check(tmp_path)
    os.truncate(weights, 2**31)
    with pytest.raises(UsageError, match=r"the node 10.0.0.1 has 1.0 GiB of memory, .* the 2.0 GiB of weights"):
        check(tmp_path)


def test_a_node_must_show_the_gpus_that_ray_counts(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    check(tmp_path, gpus=1)
    with pytest.raises(UsageError, match=r"the node 10.0.0.1 shows 1 GPUs in nvidia-smi, and Ray gave the run 2"):
        check(tmp_path, gpus=2)


def test_a_run_folder_that_ray_would_delete_with_the_job_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"trainer.run_dir: .* which Ray deletes"):
        check(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0/runs")
