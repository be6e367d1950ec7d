"""Data, the run folder and checkpoints on a real S3 server."""

import io
import time

import fsspec
import pyarrow
import pytest
import torch
import torch.distributed.checkpoint as dcp
from pyarrow import parquet

from tests.support.chaos import before_save, check_whole
from tests.support.runs import checkpoint_of, metrics_of, quick_ray, read_lines, settings
from tests.support.s3 import BUCKET, loopback_s3
from verl_lite import RunError, UsageError, train
from verl_lite.data.files import read_rows
from verl_lite.learner.stored import HashingWriter, load_weights

pytestmark = pytest.mark.needs("minio")


@pytest.mark.slow
def test_a_run_on_s3_stops_when_the_store_dies_in_a_save_and_resumes_from_the_one_before(
    model_path, tmp_path, monkeypatch
):
    overrides = {"data.train_files": f"{BUCKET}/tasks/*.parquet", "data.val_files": f"{BUCKET}/tasks.jsonl"}
    overrides |= {"trainer.run_dir": f"{BUCKET}/run", "trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 2}
    values = settings(tmp_path, model_path("dense"), overrides | {"algorithm.filter_groups.enable": False})
    table = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(read_lines(tmp_path / "tasks.jsonl")), table)
    disk = tmp_path / "s3"
    disk.mkdir()
    run = tmp_path / "run"
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # or the error would take a minute
    times = []
    with loopback_s3(disk, monkeypatch) as server, quick_ray():
        s3 = fsspec.filesystem("s3", use_listings_cache=False)
        s3.put_file(str(tmp_path / "tasks.jsonl"), f"{BUCKET}/tasks.jsonl")
        s3.pipe_file(f"{BUCKET}/tasks/0.parquet", table.getvalue())
        with pytest.raises(UsageError, match=f"data.train_files: there is no file {BUCKET}/absent.jsonl"):
            list(read_rows(f"{BUCKET}/absent.jsonl", "data.train_files"))

        def kill_the_store():
            server.process.kill()
            times.append(time.monotonic())

        message = f"cannot write.*{BUCKET}/run/checkpoints/global_step_3.*Could not connect"
        with monkeypatch.context() as patch, pytest.raises(RunError, match=message) as error:
            before_save(patch, 3, kill_the_store)
            train(values)
        print(f"after {time.monotonic() - times[0]:.0f} s: {error.value}")

        with loopback_s3(disk, monkeypatch, server.variables["AWS_ENDPOINT_URL"].removeprefix("http://")):
            assert train(values | {"actor.optim.lr": 1e-12}) == f"{BUCKET}/run"
            s3.get(f"{BUCKET}/run", str(run), recursive=True)
    check_whole(run, 3)
    assert [line["step"] for line in metrics_of(run)] == [0, 1, 2, 3]
    assert sorted(path.name for path in run.glob("checkpoints/global_step_*")) == ["global_step_2", "global_step_3"]
    # The last step moves nothing, so its weights are those of step 2 only if they were read back.
    torch.testing.assert_close(checkpoint_of(run, 3)["model"], checkpoint_of(run, 2)["model"], rtol=0, atol=1e-8)


@pytest.mark.slow
def test_loading_downloads_each_byte_of_a_checkpoint_once(tmp_path, monkeypatch, one_rank):
    saved = {f"layer_{index}": torch.randn(2**18) for index in range(40)}
    loaded = {name: torch.zeros_like(saved[name]) for name in reversed(saved)}
    url = f"{BUCKET}/weights"
    downloaded = []
    s3_class = fsspec.get_filesystem_class("s3")

    async def counting(self, method, *args, call=s3_class._call_s3, **kwargs):
        response = await call(self, method, *args, **kwargs)
        downloaded.append(response["ContentLength"] if method == "get_object" else 0)
        return response

    with loopback_s3(tmp_path, monkeypatch):
        dcp.save({"model": saved}, storage_writer=HashingWriter(url))
        monkeypatch.setattr(s3_class, "_call_s3", counting)
        load_weights(url, required=loaded, optional={})
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert 40 * 2**20 < sum(downloaded) < 41 * 2**20
