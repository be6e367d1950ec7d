"""The shell scripts, the Slurm script, the images and the KubeRay job."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import psutil
import pytest
import yaml
from kubernetes.client import V1NetworkPolicy, V1PodTemplateSpec
from packaging.requirements import Requirement
from ray.runtime_env import RuntimeEnv

from tests.support.config import ROOT, make_config
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.train import signals as stopping

SLURM = ROOT / "scripts/slurm.sh"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
PINNED = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements/constraints.txt").read_text(), re.M))
SAVE_S = make_config().trainer.shutdown_timeout_s + stopping._CLEAN_UP_S


def lint(*line):
    result = subprocess.run(line, cwd=ROOT, env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.needs("shellcheck")
def test_shell_scripts_pass_shellcheck():
    scripts = [path for folder in ROOT.glob("[!.]*/") for path in folder.rglob("*.sh")]
    assert SLURM in scripts
    lint("shellcheck", "--external-sources", "--source-path=SCRIPTDIR", ROOT / ".ci/run", *scripts)


# Given 127.0.0.1, Ray would look for the interface that leads to the internet.
STAND_INS = {
    "scontrol": """#!/bin/sh
if [ "$1" = requeue ]; then echo "$2" >requeued; else echo "NodeName=a NodeAddr=127.0.0.2 NodeHostName=a"; fi
""",
    "srun": """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
trap 'kill $(jobs -p)' TERM
for ((node = 0; node < NODES_UP; node++)); do
  "$@" &
  # Nodes of one machine that start together would take the same socket.
  while [[ $RAY_ADDRESS != nowhere && ! -S $(echo "$RAY_TMPDIR"/*/session_2*/sockets/raylet.$((node + 1))) ]]; do
    sleep 0.1
  done
done
wait
""",
}
# For the tests of exit codes, which need no cluster: a head that gives an address, and nodes that have all joined.
NO_RAY = {
    "ray": '#!/bin/sh\n[ "$2" != --head ] || echo nowhere >"$HOME/ray_current_cluster"\nexec sleep 600\n',
    "python": "#!/bin/sh\n",
    "verl-lite": """#!/bin/bash
[[ -z $EXIT ]] || exit "$EXIT"
trap 'sleep 0.3; exit $SAVED' TERM
touch started
while sleep 0.05; do :; done
""",
}
# Like the real driver, it needs the cluster after the signal.
DRIVER = f"""#!{sys.executable}
import json, os, pathlib, signal, sys, threading, ray

ray.init()
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())
nodes = sum("CPU" in node["Resources"] for node in ray.nodes())
pathlib.Path("started").touch()
stop.wait()
home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote(), timeout=60)
pathlib.Path("saved").write_text(json.dumps([sys.argv[1:], nodes, home]))
sys.exit(143)
"""


@pytest.fixture
def sbatch(tmp_path):
    """Runs the script as Slurm would on two nodes, in a network of its own."""
    jobs = []

    def submit(programs, *arguments, **variables):
        for name, text in (STAND_INS | programs).items():
            (program := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
            program.write_text(text)
            program.chmod(0o755)
        (tmp_path / "home").mkdir()
        environment = {"PATH": f"{tmp_path}/bin:{PATH}", "HOME": f"{tmp_path}/home", "RAY_TMPDIR": scratch}
        environment |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "a", "NODES_UP": "2"}
        private = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with open(tmp_path / "log", "w") as log:
            line = [*private, SLURM, *arguments]
            jobs.append(subprocess.Popen(line, cwd=tmp_path, env=environment | variables, stderr=log))
        return jobs[-1]

    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # tmp_path is too long for Ray's sockets
        yield submit
        for job in jobs:
            if job.poll() is None:
                for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def await_driver(job, folder):
    deadline = time.monotonic() + 180
    while not (folder / "started").exists():
        assert job.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.05)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.needs("unshare", "ip")
def test_slurm_starts_ray_and_lets_the_driver_save_before_the_time_limit(sbatch, tmp_path):
    job = sbatch({"verl-lite": DRIVER}, "recipe=gsm8k", "model.path='a b'")
    await_driver(job, tmp_path)
    started = psutil.Process(job.pid).children(recursive=True)

    (head,) = (process.environ() for process in started if process.name() == "gcs_server")
    assert Path(head["HOME"], "ray_bootstrap_config.yaml").is_file() and not any((tmp_path / "home").iterdir())
    assert (head["RAY_USAGE_STATS_ENABLED"], head["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "")
    assert head["RAY_AUTH_MODE"] == "token" and len(head["RAY_AUTH_TOKEN"]) == 64
    tables = "".join(path.read_text() for path in Path(f"/proc/{job.pid}/net").glob("tcp*"))
    sockets = map(str.split, tables.splitlines())
    ports = {int(fields[1].split(":")[1], 16) for fields in sockets if fields[3] == "0A"}  # listening
    assert ports and not ports & {6379, 8265, 52365}  # no job API, and no clash with a Ray that the site runs

    name, seconds = re.search(r"^#SBATCH --signal=B:(\w+)@(\d+)", SLURM.read_text(), re.M).groups()
    assert int(seconds) > SAVE_S
    job.send_signal(signal.Signals[f"SIG{name}"])
    assert job.wait(90) == 143, (tmp_path / "log").read_text()
    (command, *overrides), nodes, home = json.loads((tmp_path / "saved").read_text())
    config = training_config(compose(overrides))
    assert (command, nodes, config.trainer.nnodes, home) == ("train", 2, 2, f"{tmp_path}/home")
    assert config.trainer.run_dir.endswith("/slurm-7") and config.model.path == "a b"
    assert (tmp_path / "requeued").read_text() == "7\n"
    deadline = time.monotonic() + 60
    while left := list(filter(is_alive, started)):
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


@pytest.mark.needs("unshare", "ip")
def test_slurm_gives_up_on_a_node_that_never_joins(sbatch, tmp_path):
    programs = {"verl-lite": "#!/bin/sh\ntouch started\n", "ray": NO_RAY["ray"]}
    nodes = [
        {"NodeManagerHostname": name, "Alive": alive, "Resources": resources}
        for name, alive, resources in [("head", True, {}), ("a", True, {"CPU": 1}), ("b", False, {"CPU": 1})]
    ]
    (tmp_path / "ray.py").write_text(f"init = dict\nnodes = lambda: {nodes}\n")
    assert sbatch(programs, JOIN_TIMEOUT_S="2", PYTHONPATH=str(tmp_path)).wait(30) == 1
    assert "1 of 2 nodes joined Ray within JOIN_TIMEOUT_S: ['a']" in (tmp_path / "log").read_text()
    assert not (tmp_path / "started").exists()


@pytest.mark.slow
@pytest.mark.needs("unshare", "ip")
@pytest.mark.parametrize(
    ("sent", "variables", "code", "requeued"),
    [
        (None, {"EXIT": "0"}, 0, False),
        (None, {"EXIT": "1"}, 1, False),
        (None, {"EXIT": "2"}, 2, False),
        (None, {"EXIT": "2", "LAUNCHER": "true"}, 0, False),
        (None, {"EXIT": "0", "MAX_RESTARTS": "many"}, 2, False),
        (signal.SIGTERM, {"SAVED": "143"}, 143, False),
        (signal.SIGUSR1, {"SAVED": "0"}, 0, False),
        (signal.SIGUSR1, {"SAVED": "143", "SLURM_RESTART_COUNT": "19"}, 143, True),
        (signal.SIGUSR1, {"SAVED": "143", "SLURM_RESTART_COUNT": "20"}, 143, False),
    ],
)
def test_slurm_exits_as_the_driver_and_requeues_only_for_time(sent, variables, code, requeued, sbatch, tmp_path):
    job = sbatch(NO_RAY, **variables)
    if sent:
        await_driver(job, tmp_path)
        job.send_signal(sent)
    assert (job.wait(30), (tmp_path / "requeued").exists()) == (code, requeued)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_image_passes_hadolint_and_has_what_it_installs(device):
    path = ROOT / f"docker/Dockerfile.{device}"
    lint("hadolint", path)
    text, project = path.read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    sources = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel.get("force-include", ())}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)) >= sources | {"requirements"}

    extras = project["project"]["optional-dependencies"]
    wanted = re.search(r"^ARG EXTRAS=(.*)", text, re.M)[1].split(",")
    assert {"cluster", "s3"} <= set(wanted) <= set(extras)
    if device == "cuda":
        assert re.search(r"vllm==(\S+)", text)[1] in Requirement(extras["vllm"][0]).specifier
        # The kernels must match the FlashInfer that vLLM brings, and only root can install them.
        assert text.index("vllm==") < text.index("python -m flashinfer download-kernels") < text.index("\nUSER ")
    home = re.search(r"^ENV HOME=(\S+) RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=\"\"", text, re.M)[1]
    assert f">{home}/ray_bootstrap_config.yaml" in text


def test_the_rayjob_is_valid_fits_its_run_and_leaves_time_to_save():
    job, policy = yaml.safe_load_all((ROOT / "docker/rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    head, worker = (V1PodTemplateSpec.model_validate(own["template"]) for own in (cluster["headGroupSpec"], group))
    fence = V1NetworkPolicy.model_validate(policy).spec.pod_selector.match_labels
    assert (cluster["rayVersion"], cluster["authOptions"]) == (PINNED["ray"], {"mode": "token"})

    program, command, *overrides = shlex.split(job["spec"]["entrypoint"])
    trainer = training_config(compose(overrides)).trainer
    gpus = int(worker.spec.containers[0].resources.limits["nvidia.com/gpu"])
    assert (program, command, trainer.run_dir[:5]) == ("verl-lite", "train", "s3://")
    assert (trainer.nnodes, trainer.n_gpus_per_node) == (group["replicas"], gpus)

    environment = RuntimeEnv(**yaml.safe_load(job["spec"]["runtimeEnvYAML"]))
    before_kill_s = int(environment.env_vars()["RAY_JOB_STOP_WAIT_TIME_S"])
    lingers_s = int(group["template"]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    for pod in (head, worker):
        assert min(before_kill_s, lingers_s, pod.spec.termination_grace_period_seconds) > SAVE_S
        assert fence.items() <= pod.metadata.labels.items()
        (shared,) = (mount.name for mount in pod.spec.containers[0].volume_mounts if mount.mount_path == "/dev/shm")
        assert {volume.name: volume for volume in pod.spec.volumes}[shared].empty_dir.medium == "Memory"
