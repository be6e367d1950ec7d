"""Data, the run folder and checkpoints on a real S3 server."""

import io

import fsspec
import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.support.runs import checkpoint_of, episodes_of, metrics_of, read_lines, settings
from tests.support.s3 import BUCKET, loopback_s3
from verl_lite import UsageError, train
from verl_lite.cluster.runtime import ray_session
from verl_lite.data.files import read_rows

pytestmark = pytest.mark.needs("minio")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, loopback_s3(tmp_path_factory.mktemp("s3"), patch):
        yield fsspec.filesystem("s3", use_listings_cache=False)


def test_a_run_reads_its_tasks_from_s3_and_resumes_from_there(s3, model_path, tmp_path):
    overrides = {"data.train_files": f"{BUCKET}/tasks/*.parquet", "data.val_files": f"{BUCKET}/tasks.jsonl"}
    overrides |= {"trainer.run_dir": f"{BUCKET}/run", "trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 2}
    values = settings(tmp_path, model_path("dense"), overrides | {"trainer.total_training_steps": 2})
    s3.put_file(str(tmp_path / "tasks.jsonl"), f"{BUCKET}/tasks.jsonl")
    parquet.write_table(pyarrow.Table.from_pylist(read_lines(tmp_path / "tasks.jsonl")), table := io.BytesIO())
    s3.pipe_file(f"{BUCKET}/tasks/0.parquet", table.getvalue())
    with ray_session():
        assert train(values) == f"{BUCKET}/run"
        train(values | {"trainer.total_training_steps": 3, "actor.optim.lr": 1e-12})

    s3.get(f"{BUCKET}/run", str(run := tmp_path / "run"), recursive=True)
    assert [line["step"] for line in metrics_of(run)] == [0, 1, 2, 3]
    assert [len(episodes_of(run, step)) for step in (1, 2, 3)] == [8, 8, 8]
    assert sorted(path.name for path in run.glob("checkpoints/global_step_*")) == ["global_step_2", "global_step_3"]
    # The last step moves nothing, so its weights are those of step 2 only if they were read back.
    torch.testing.assert_close(checkpoint_of(run, 3)["model"], checkpoint_of(run, 2)["model"], rtol=0, atol=1e-8)


def test_a_missing_object_is_a_usage_error(s3):
    with pytest.raises(UsageError, match=f"data.train_files: there is no file {BUCKET}/absent.jsonl"):
        list(read_rows(f"{BUCKET}/absent.jsonl", "data.train_files"))
