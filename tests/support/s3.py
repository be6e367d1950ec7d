"""A real S3 server, MinIO, with one bucket."""

import contextlib
import os
import socket
import subprocess
import time
from dataclasses import dataclass

import fsspec

BUCKET = "s3://runs"
_USER, _PASSWORD = "tester", "not-a-secret"


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    variables: dict  # by which a client finds the server, and asks nothing else for credentials


def client_variables(address):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
    }


@contextlib.contextmanager
def minio(folder, address, prefix=()):
    """`prefix` is a command that runs it, as in another network namespace."""
    (folder / "data" / BUCKET.removeprefix("s3://")).mkdir(parents=True, exist_ok=True)  # a folder there is a bucket
    variables = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "MINIO_UPDATE": "off"}
    variables |= {"MINIO_BROWSER": "off", "HOME": str(folder), "PATH": os.environ["PATH"]}
    with open(folder / "minio.log", "wb") as log:
        line = [*prefix, "minio", "server", "--quiet", "--address", address, folder / "data"]
        process = subprocess.Popen(line, env=variables, stdout=log, stderr=log)
    try:
        yield Server(process, client_variables(address))
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def loopback_s3(folder, patch, address=None):
    """Serves until the block ends, and points this process and its children at it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = address or f"127.0.0.1:{probe.getsockname()[1]}"
    with minio(folder, address) as server:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        deadline = time.monotonic() + 60
        while True:
            try:
                fsspec.filesystem("s3", use_listings_cache=False).ls(BUCKET)
                break
            except Exception:
                assert time.monotonic() < deadline, (folder / "minio.log").read_text()
                time.sleep(0.2)
        yield server
