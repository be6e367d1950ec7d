"""Three real nodes with separate networks, of which only the head has the user's project."""

import json
import zlib

import pytest

from tests.support.nodes import SCRATCH, ray_nodes
from tests.support.runs import as_arguments, episodes_of, metrics_of, settings
from tests.support.s3 import BUCKET

pytestmark = pytest.mark.needs("minio", "ip", "unshare", "nsenter", "setpriv")
_PROJECT = {
    "grading/reward.py": """
import json, socket
from pathlib import Path
from hashing import spread

def score(solution_str, extra_info, offset_file):
    scale = float(Path(__file__).with_name("scale.txt").read_text())
    return scale * spread(solution_str) + float(Path(offset_file).read_text())
""",
    "grading/hashing.py": "import zlib\nspread = lambda text: zlib.crc32(text.encode()) % 1000 / 1000",
    "grading/scale.txt": "0.5",
    "grading/.env": "KEY=secret",
    "assets/offset.txt": "0.25",
}
# Each refusal would cost a command the seconds that it takes to import torch.
_REFUSALS = """
import json, os, sys, time, ray
from verl_lite.cluster.nodes import check_nodes
from verl_lite.cluster.placement import Placement
from verl_lite.config.defaults import default_config
from verl_lite.errors import UsageError
from verl_lite.observe.run_folder import RunFolder

ray.init(runtime_env=json.loads(sys.argv[1]), logging_level="ERROR")
placement = Placement(default_config({"trainer.nnodes": 3}))
for url, overrides in json.loads(sys.argv[2]):
    (folder := RunFolder(url)).create()
    try:
        check_nodes(default_config(overrides), placement, folder)
        print("accepted")
    except UsageError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in _PROJECT.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, project):
    with ray_nodes(tmp_path_factory.mktemp("cluster"), project) as cluster:
        yield cluster


def test_a_run_trains_on_three_nodes_with_a_plugin_that_only_the_head_has(cluster, project, model_path, tmp_path):
    overrides = {"trainer.nnodes": 3, "trainer.placement": "split", "actor.n_devices": 2, "rollout.n_devices": 2}
    overrides |= {"data.train_files": f"{BUCKET}/tasks.jsonl", "trainer.run_dir": f"{BUCKET}/run"}
    overrides |= {"reward.fn": "grading/reward.py:score", "+reward.kwargs.offset_file": "assets/offset.txt"}
    values = settings(tmp_path, model_path("dense"), overrides | {"trainer.total_training_steps": 2})
    cluster.s3("put_file", str(tmp_path / "tasks.jsonl"), f"{BUCKET}/tasks.jsonl")
    run = cluster.start("-m", "verl_lite", "train", *as_arguments(values))
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output

    cluster.s3("get", f"{BUCKET}/run", str(folder := tmp_path / "run"), recursive=True)
    assert [line["step"] for line in metrics_of(folder)] == [1, 2]
    assert metrics_of(folder)[0]["train_infer_diff/max_abs"] < 1e-4
    episodes = episodes_of(folder, 1) + episodes_of(folder, 2)
    expected = [zlib.crc32(episode["response"].encode()) % 1000 / 2000 + 0.25 for episode in episodes]
    assert len(episodes) == 16 and [episode["score"] for episode in episodes] == pytest.approx(expected)
    assert len(list(folder.glob("checkpoints/global_step_2/actor/*.distcp"))) == 2
    assert not list(folder.glob(".*"))
    assert "verl-lite-files" not in (folder / "config.yaml").read_text()
    for node in (1, 2):
        assert not list(cluster.path(node, project).iterdir())
        (copy,) = cluster.path(node, SCRATCH).glob("verl-lite-files-*")
        files = {str(path).partition(f"{project}/")[2] for path in copy.rglob("*") if path.is_file()}
        assert {name for name in files if "__pycache__" not in name} == set(_PROJECT) - {"grading/.env"}


def refusals(cluster, cases, runtime_env=None):
    process = cluster.start("-c", _REFUSALS, json.dumps(runtime_env), json.dumps(cases), stderr=None)
    return process.communicate(timeout=120)[0].splitlines()


def test_folders_that_only_the_head_has_are_refused(cluster, project, tmp_path):
    replay = {"mixer.replay_dir": str(project / "grading")}
    cases = [
        (project / "run", {}),
        (tmp_path, replay),
        (tmp_path, {"model.path": str(project / "assets")}),
        (tmp_path, {}),
    ]
    run, replay, model, shared = refusals(cluster, [(str(url), overrides) for url, overrides in cases])
    for message in (run, replay, model):
        assert message.split()[2] in cluster.addresses[1:]
    assert f"does not share trainer.run_dir={project}/run" in run and "mixer.replay_dir" in replay
    assert model.endswith(f"has no folder {project}/assets (model.path)")
    assert shared == "accepted"
    assert not [*project.rglob(".node-check*"), *tmp_path.iterdir()]


def test_a_node_whose_package_cannot_even_be_imported_is_named(cluster, tmp_path):
    package = cluster.path(2, f"{SCRATCH}/other/verl_lite")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError")
    runtime_env = {"env_vars": {"PYTHONPATH": f"{SCRATCH}/other:${{PYTHONPATH}}"}}
    (message,) = refusals(cluster, [(str(tmp_path), {})], runtime_env)
    assert message.startswith(f"the node {cluster.addresses[2]} has another version of verl_lite")


def test_ray_notices_a_removed_node_within_seconds(cluster):
    script = """
import ray, time
ray.init(logging_level="ERROR")
print(flush=True)
while not (dead := [node["NodeManagerAddress"] for node in ray.nodes() if not node["Alive"]]):
    time.sleep(0.1)
print(*dead)
"""
    process = cluster.start("-c", script, stderr=None)
    process.stdout.readline()
    cluster.remove(1)
    assert cluster.addresses[1] in process.communicate(timeout=20)[0].splitlines()
