import subprocess
import sys

from tests.support.config import ROOT

_WITHOUT_THE_REST = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "hydra", "omegaconf", "vllm", "pyarrow", "math_verify"]))
runpy.run_module("scripts.bench.gpu", run_name="__main__")
"""


def test_the_gpu_benchmark_needs_neither_ray_nor_hydra():
    command = [sys.executable, "-c", _WITHOUT_THE_REST, "--tiny", "--no-compile"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    sides = [line.split(":")[0] for line in result.stdout.splitlines() if "tokens/s" in line]
    assert sides == ["transformers", "verl_lite"] * 2
