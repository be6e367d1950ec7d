"""Runs the tests of the GPU kernels in Triton's interpreter, which must be chosen before Triton is imported."""

import os
import subprocess
import sys

import pytest

from tests.support.config import ROOT


@pytest.mark.slow
@pytest.mark.vllm  # vLLM's CPU build brings Triton along.
def test_the_kernels_follow_their_definitions():
    command = [sys.executable, "-m", "pytest", "-q", "tests/cuda/test_kernels.py"]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout
