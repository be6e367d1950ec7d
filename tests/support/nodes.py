"""A real Ray cluster on this machine, whose nodes share nothing but a network and the files outside one folder.

Each node has network, mount and process namespaces of its own. A bridge joins them in one more, where MinIO listens.
None has a name or a route to anywhere else, and each ends with its first process, which waits on a pipe from this one.
"""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.config import ROOT
from tests.support.s3 import BUCKET, client_variables, minio

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_NETWORK, _PORT = "10.77.0", 6379
_S3 = f"{_NETWORK}.254:9000"
_START_TIMEOUT_S = 120
SCRATCH = "/dev/shm"  # each node has its own, as HOME and TMPDIR
_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A dead node refuses at once, so it is noticed in 3 s. A busy one has 3 × 10 s to answer.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "10000",
    "RAY_health_check_failure_threshold": "3",
}
_S3_CLIENT = """
import fsspec, pickle, sys
fs = fsspec.filesystem("s3", use_listings_cache=False)
while sys.stdin.buffer.peek():
    method, arguments, options = pickle.load(sys.stdin.buffer)
    try:
        reply = getattr(fs, method)(*arguments, **options)
    except Exception as error:
        reply = error if isinstance(error, FileNotFoundError) else OSError(repr(error))
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""


class _Machine:
    def __init__(self):
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen([*_UNSHARE, "bash", "-c", "echo; read"], stdin=pipe, stdout=pipe)
        assert self._holder.stdout.readline(), "unshare failed"
        self.pid = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid"]

    def shell(self, script, *arguments):
        subprocess.run([*self.prefix, "sh", "-ec", script, "sh", *map(str, arguments)], check=True, timeout=60)

    def end(self):
        """When the first process of a namespace dies, the kernel sends SIGKILL to all others there."""
        if self._holder.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        self._holder.communicate()


class Cluster:
    """Node 0 is the head. A Placement numbers the nodes in an order of its own, so go by their addresses."""

    def __init__(self, stack, folder, private, count):
        self.addresses = [f"{_NETWORK}.{node + 1}" for node in range(count)]
        self._stack, self._private, self._folder = stack, private, folder
        self._variables = os.environ | _RAY | client_variables(_S3)
        self._variables |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), SCRATCH)
        self._variables |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONPATH": str(ROOT)}
        self._variables |= {"GLOO_SOCKET_IFNAME": "eth0"}
        hub = self._new_machine()
        hub.shell(f"ip link set lo up; ip link add hub up type bridge; ip address add {_NETWORK}.254/24 dev hub")
        stack.enter_context(minio(folder, _S3, ["nsenter", f"--target={hub.pid}", "--net", *_DIES_WITH_PARENT]))
        pipe = subprocess.PIPE
        self._client = self._spawn(hub, [sys.executable, "-c", _S3_CLIENT], stdin=pipe, stdout=pipe)
        self._nodes = [self._add_node(hub, node) for node in range(count)]

    def start(self, *arguments, cwd=None, variables=None, **options):
        """Runs Python with these arguments on the head, in the private folder. `options` are Popen's.

        The Popen is that of nsenter, which has the command's exit code and passes no signal on.
        """
        variables = {"RAY_ADDRESS": f"{self.addresses[0]}:{_PORT}"} | (variables or {})
        line = ["env", f"--chdir={cwd or self._private}", sys.executable, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return self._spawn(self._nodes[0], line, variables, **options)

    def s3(self, method, *arguments, **options):
        """Calls a method of s3fs, such as cat_file, pipe_file, find or get, where the bucket can be reached."""
        pickle.dump((method, arguments, options), self._client.stdin)
        self._client.stdin.flush()
        if isinstance(reply := pickle.load(self._client.stdout), Exception):
            raise reply
        return reply

    def path(self, node, path):
        """Where this process finds a node's file."""
        return Path(f"/proc/{self._nodes[node].pid}/root{path}")

    def remove(self, node):
        """Kills every process of the node."""
        self._nodes[node].end()

    def _new_machine(self):
        self._stack.callback((machine := _Machine()).end)
        return machine

    def _spawn(self, machine, line, variables=None, **options):
        process = subprocess.Popen([*machine.prefix, *line], env=self._variables | (variables or {}), **options)
        self._stack.enter_context(process)
        self._stack.callback(machine.end)  # first, or leaving the Popen would wait for it
        return process

    def _add_node(self, hub, node):
        machine = self._new_machine()
        into = ["nsenter", f"--target={hub.pid}", "--net", "ip", "link", "add", f"node{node}", "up", "master", "hub"]
        subprocess.run([*into, "type", "veth", "peer", "name", "eth0", "netns", str(machine.pid)], check=True)
        machine.shell(
            f"ip link set lo up; ip address add {self.addresses[node]}/24 dev eth0; ip link set eth0 up;"
            f"mount -t tmpfs scratch {SCRATCH};"
            f"echo {{}} > {SCRATCH}/ray_bootstrap_config.yaml"  # or Ray would ask the clouds' metadata addresses
        )
        if node:
            machine.shell('mount -t tmpfs hidden "$1"', self._private)
        return machine

    def _start_ray(self, cpus):
        common = ["--num-cpus", str(cpus), "--num-gpus", "0", "--object-store-memory", str(2**27)]
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false", "--disable-usage-stats"]
        roles = [head] + [[f"--address={self.addresses[0]}:{_PORT}"]] * (len(self._nodes) - 1)
        with open(log := self._folder / "ray.log", "ab") as file:
            starts = [
                self._spawn(
                    machine, [*_RAY_START, f"--node-ip-address={address}", *common, *role], stdout=file, stderr=file
                )
                for machine, address, role in zip(self._nodes, self.addresses, roles, strict=True)
            ]
        for start in starts:
            assert start.wait(_START_TIMEOUT_S) == 0, log.read_text()

    def _wait_for_s3(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            with contextlib.suppress(OSError):
                return self.s3("ls", BUCKET)
            assert time.monotonic() < deadline, (self._folder / "minio.log").read_text()
            time.sleep(0.2)


_RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start"]
_DIES_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]


@contextlib.contextmanager
def ray_nodes(folder, private, count=3, cpus=2):
    """`folder` takes the logs and the bucket. The folder `private` is empty on every node but the head."""
    trial = [*_UNSHARE, "ip", "link", "add", "hub", "type", "bridge"]
    if (result := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"namespaces cannot be made here: {result.stderr.strip()}")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, private, count)
        cluster._start_ray(cpus)
        cluster._wait_for_s3()
        yield cluster
