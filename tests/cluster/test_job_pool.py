"""Jobs on real Ray workers that die or hang."""

import asyncio
import contextlib
import os
from dataclasses import replace

import pytest

from verl_lite.cluster import job_pool as job_pool_module
from verl_lite.cluster.handle import InProcessHandle
from verl_lite.cluster.job_pool import JobPool, JobWorker, job_pool
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pool import WorkerDied
from verl_lite.config.defaults import default_config
from verl_lite.core.errors import InfraError, RunError, UsageError
from verl_lite.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow


def opener(folder):
    """The work travels as code. A job's name says how it ends, and its file counts the tries."""

    async def work(job):
        with (folder / job).open("a") as file:
            file.write(".")
        if job == "always dies" or (job == "dies once" and (folder / job).read_text() == "."):
            os._exit(1)
        if job == "hangs":
            await asyncio.sleep(3600)
        return os.getpid()

    return lambda config, worker_count: contextlib.nullcontext(work)


@pytest.mark.usefixtures("shared_ray")
async def test_a_dead_worker_is_replaced_and_its_job_is_tried_a_bounded_number_of_times(tmp_path):
    config = default_config({"trainer.max_restarts": 1, "trainer.stall_timeout_s": 3})
    with job_pool(config, opener(tmp_path), 2, RunFolder(str(tmp_path))) as pool:
        jobs = ["always dies", "hangs", "dies once"]
        deadly, hung, retried = await asyncio.gather(*map(pool.run, jobs), return_exceptions=True)
        await pool.close()
    assert isinstance(deadly, InfraError) and "2 workers died on it" in str(deadly)
    assert isinstance(hung, InfraError) and "trainer.stall_timeout_s" in str(hung)
    assert isinstance(retried, int) and retried != os.getpid()
    assert [(tmp_path / job).read_text() for job in jobs] == ["..", ".", ".."]


class Stillborn(JobWorker):
    async def start(self, open_work, setup):
        raise WorkerDied("its node is gone")


async def test_a_place_whose_worker_cannot_start_is_given_up(tmp_path):
    spawners = [lambda: InProcessHandle(Stillborn()), lambda: InProcessHandle(JobWorker())]
    pool = JobPool(default_config({}), opener(tmp_path), spawners)
    assert await asyncio.gather(pool.run("a"), pool.run("b")) == [os.getpid()] * 2
    with pytest.raises(RunError, match="no worker is left: its node is gone"):
        await JobPool(default_config({}), opener(tmp_path), spawners[:1]).run("c")


def test_no_more_workers_ask_the_judge_than_it_takes_requests(tmp_path):
    config = default_config({"reward.judge.base_url": "http://judge.invalid/v1", "reward.judge.max_concurrent": 1})
    with job_pool(config, opener(tmp_path), 4, RunFolder(str(tmp_path))) as pool:
        assert pool.size == 1


@pytest.mark.usefixtures("shared_ray")
def test_a_node_that_does_not_share_the_folder_is_refused(tmp_path):
    config = default_config({})
    placement = Placement(replace(config, trainer=replace(config.trainer, n_gpus_per_node=0)))
    try:
        job_pool_module._check_nodes(placement, RunFolder(str(tmp_path)))
        only_here = RunFolder("memory://tasks")  # Each process has its own such file system.
        with pytest.raises(UsageError, match=r"cannot use memory://tasks .* shared file system"):
            job_pool_module._check_nodes(placement, only_here)
    finally:
        placement.release()
    assert list(tmp_path.iterdir()) == []


def test_the_workers_are_spread_by_the_nodes_cores():
    assert job_pool_module._nodes_of_workers([1, 3], None) == [0, 1, 1, 1]
    assert job_pool_module._nodes_of_workers([1, 3], 2) == [0, 1]
    assert job_pool_module._nodes_of_workers([1, 1], 3) == [0, 1, 0]
