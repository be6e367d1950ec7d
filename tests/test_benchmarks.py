import os
import subprocess
import sys

from tests.support.config import ROOT
from verl_lite.cluster.placement import ALLOCATOR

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


def test_memory_does_not_grow_with_the_chunks_of_logits(tmp_path):
    program = f"""
from scripts.bench.long_context import save_model, update
save_model("dense", {str(tmp_path)!r}, vocab_size=32_000, max_position_embeddings=8192)
peaks = [update({str(tmp_path)!r}, 1, tokens, 32_000, chunk_mb=16)[1] for tokens in (512, 8192)]
print((peaks[1] - peaks[0]) / (8192 * 32_000 * 4))
"""
    options = {"cwd": ROOT, "env": os.environ | ALLOCATOR, "capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run([sys.executable, "-c", program], **options)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.5  # of all the logits
