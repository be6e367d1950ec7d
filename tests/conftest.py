import functools
import importlib.util
import os
import shutil
import subprocess

import pytest

from tests.support.extras import is_installed, program

# No test may reach outside this machine.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("RAY_ADDRESS", None)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a thread that spins takes the core from a test that runs beside it


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Leave the slow tests out, unless --full is given or the command names the tests to run."""
    names_tests = config.args_source is config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    if config.option.full or names_tests:
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
    items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    from verl_lite.rollout.selection import installed_vllm_build

    if item.get_closest_marker("vllm") and installed_vllm_build() != "cpu":
        pytest.skip("vLLM's CPU build is not installed; scripts/test.sh installs it")
    if item.get_closest_marker("bubblewrap") and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    for name in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
    for name in (name for marker in item.iter_markers("extra") for name in marker.args):
        if not is_installed(name):
            pytest.skip(f"{name} is not installed; run scripts/install_extras.sh {name}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test that needs torchvision in the Python that has it. All others show that verl_lite needs none."""
    needs_torchvision = any("torchvision" in marker.args for marker in pyfuncitem.iter_markers("extra"))
    if not needs_torchvision or importlib.util.find_spec("torchvision"):
        return None
    command = [program("torchvision"), "-m", "pytest", "-q", "-s", "--tb=short", pyfuncitem.nodeid]
    assert subprocess.run(command, cwd=pyfuncitem.config.rootpath).returncode == 0
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = any(map(item.get_closest_marker, ("vllm", "bubblewrap", "needs", "extra")))
    if report.skipped and required and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"this test may not skip in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _no_secrets_of_another_test():
    yield
    from verl_lite.config.references import REFERENCES
    from verl_lite.core.redaction.known import SECRETS

    SECRETS.clear()
    REFERENCES.clear()


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """The folder of the tiny model with a given name."""
    from tests.support.models import save_model

    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """The folder of the tiny model with a given chat template."""
    from tests.support.templates import save_agent_model

    return functools.cache(lambda name="chatml": save_agent_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def shared_ray():
    from tests.support.runs import quick_ray

    with quick_ray():
        yield


@pytest.fixture(scope="module")
def one_rank():
    from tests.support.ranks import lone_rank

    with lone_rank():
        yield


@pytest.fixture(scope="module")
def gpu_rank():
    import torch

    from tests.support.ranks import lone_rank

    with lone_rank(torch.device("cuda:0")):
        yield
