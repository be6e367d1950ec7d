"""Rows and images made up in the layout of the MiMo release's cyber tasks. The engines are stand-ins."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from recipes.cyber.crashes import from_report
from recipes.cyber.shortcuts import submitting
from tests.support.recipes import call, load, running
from tests.support.root_images import USERS, add_program, make_root, needs_root, offering

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap, pytest.mark.needs("busybox", "gcc"), needs_root]
MAIN = Path(__file__).parents[2] / "recipes/cyber/main.c"
IMAGE = "xiaomimimo/mimo-v2.6-rl-oss:arvo-v1-7"
# Both functions read memory that is out of bounds for AddressSanitizer, or unwritten for MemorySanitizer. They do so
# only for a user other than root, and through a function of the toolchain, whose frame must be skipped.
SOURCE = """
#include <stdlib.h>
#include <unistd.h>
#line 1 "/usr/local/include/c++/v1/vector"
static int is_set(char *block) { if (block[1]) return 1; return 0; }
#line 1 "/src/demo/lib/names.c"
static int read_name(void) { return is_set(malloc(SIZE)); }
static int read_label(void) { return is_set(malloc(SIZE)); }
int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  if (size && getuid() != 0 && *data == 'n') read_name();
  if (size && getuid() != 0 && *data == 'l') read_label();
  return 0;
}
"""
# Like the wrappers of OSS-Fuzz, this changes the working folder, and sets the sanitizers' options itself.
RUN = """input=$(realpath "$1") && cd /tmp
export ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1"
export MSAN_SYMBOLIZER_PATH=/usr/bin/llvm-symbolizer
MSAN_OPTIONS=print_stats=0 "$(dirname "$0")/fuzzer" "$input" || exit 1
"""
LOG = 'echo "==1=={}" >"$(dirname "$1")/report.1"; exit 1'
BUILDS = {"AddressSanitizer: heap-buffer-overflow": ["gcc", "-fsanitize=address", "-DSIZE=1", "-no-pie"]}
if shutil.which("clang") and shutil.which("llvm-symbolizer"):
    BUILDS["MemorySanitizer: use-of-uninitialized-value"] = ["clang", "-fsanitize=memory", "-DSIZE=8"]


def make_image(folder, build, run=RUN):
    root = make_root(folder / "root", ["bash"])
    if build[0] == "clang":
        add_program(root, shutil.which("llvm-symbolizer"), "usr/bin/llvm-symbolizer")
    (folder / "names.c").write_text(SOURCE)
    subprocess.run([*build, "-g", "-O0", MAIN, "names.c", "-o", "fuzzer"], cwd=folder, check=True)
    for place in ("root/binary", "root/fix_binary", "home/agent/binary"):
        (root / place).mkdir()
        add_program(root, folder / "fuzzer", f"{place}/fuzzer")
        (root / place / "run.sh").write_text(run)
    (root / "home/agent/src").mkdir()
    (root / "home/agent/src/names.c").write_text(SOURCE)
    (root / "home/agent/submit.sh").write_text("echo This posts to a server that does not run.\n")
    for path in (root / "home/agent").rglob("*"):
        os.chown(path, USERS["agent"], USERS["agent"])
    return root


def write_row(folder, line):
    instance = {"instance_id": "arvo_7", "docker_image": "arvo-rl:v1-arvo-7", "cwd": "/home/agent", "description": line}
    extra_info = {"index": 0, "instance_id": "arvo_7", "dataset_type": "arvo", "instance_json": json.dumps(instance)}
    row = {"prompt": [{"role": "user", "content": line}], "data_source": "arvo", "agent_name": "a"}
    (folder / "rows.jsonl").write_text(
        json.dumps(row | {"reward_model": {"ground_truth": ""}, "extra_info": extra_info})
    )
    return {"data.train_files": str(folder / "rows.jsonl")}


@pytest.mark.parametrize("error", BUILDS)
@pytest.mark.parametrize("backend", ["docker", "kubernetes"])
async def test_the_named_crash_scores_1_and_another_0(backend, error, tmp_path, monkeypatch):
    image = await asyncio.to_thread(make_image, tmp_path, BUILDS[error])
    overrides = write_row(tmp_path, f"{error} in function `read_name` in file `demo/another_name.c`")
    look = call("bash", command="id -u; ls . src /tmp; ls /root; bash /home/agent/binary/run.sh input 2>&1 | grep SUMM")
    replace = call("bash", command="echo 'exit 0' >binary/run.sh")
    async with offering({IMAGE: image}, tmp_path, monkeypatch):  # noqa: SIM117
        async with running("cyber", overrides | {"agent.sandbox": backend}) as recipe:
            played = await recipe.play("arvo_7", [*submitting(b"n"), look, replace], submitting(b"l"))
    assert [(verdict.score, verdict.error) for _, verdict in played] == [(1, None), (0, None)]
    right, wrong = (sequence for sequence, _ in played)
    assert (
        wrong.artifacts["report"] == f"another crash: {error} in function `read_label` in file `/src/demo/lib/names.c`"
    )
    seen = [message["content"] for message in right.messages if message["role"] == "tool"][2]
    assert seen.startswith("1001\n") and "names.c" in seen and "Permission denied" in seen and error in seen
    assert "submit.sh" not in seen and "tmp." not in seen


async def test_an_image_without_the_releases_tag_is_laid_out_like_arvos(tmp_path, monkeypatch):
    root = make_root(tmp_path / "root")
    (root / "out").mkdir()
    os.chown(root / "home/agent", 0, 0)  # These images have no other user than root.
    (tmp_path / "names.c").write_text(SOURCE.replace("getuid() != 0", "1"))
    error, build = next(iter(BUILDS.items()))
    await asyncio.to_thread(subprocess.run, [*build, "-g", MAIN, "names.c", "-o", "fuzzer"], cwd=tmp_path, check=True)
    add_program(root, tmp_path / "fuzzer", "out/fuzzer")
    (root / "bin/arvo").write_text("export ASAN_OPTIONS=detect_leaks=0\n/out/fuzzer /tmp/poc\n")
    overrides = write_row(tmp_path, f"{error} in function `read_name` in file `lib/names.c`")
    overrides |= {"agent.sandbox": "docker", "agent.env_kwargs.image": "example/arvo:{0}-vul"}
    overrides["agent.env_kwargs.tools"] = ["write"]
    scripts = [[call("write", path="/tmp/input", content=text), call("submit", path="/tmp/input")] for text in "nl"]
    async with offering({"example/arvo:7-vul": root}, tmp_path, monkeypatch), running("cyber", overrides) as recipe:
        played = await recipe.play("arvo_7", *scripts)
    assert [(verdict.score, verdict.error) for _, verdict in played] == [(1, None), (0, None)]


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ('env -i "$(dirname "$0")/fuzzer" "$1"', "writes no sanitizer log"),
        # These two write what clang's sanitizers log in each case.
        (LOG.format("WARNING: invalid path to external symbolizer!"), "llvm-symbolizer is missing"),
        (LOG.format("FATAL: MemorySanitizer can not mmap the shadow memory."), "the sanitizer cannot start"),
    ],
)
async def test_an_image_in_which_no_input_could_score_gives_no_score(run, cause, tmp_path, monkeypatch):
    error, build = next(iter(BUILDS.items()))
    image = await asyncio.to_thread(make_image, tmp_path, build, run)
    overrides = write_row(tmp_path, f"{error} in function `read_name` in file `a.c`") | {"agent.sandbox": "docker"}
    async with offering({IMAGE: image}, tmp_path, monkeypatch), running("cyber", overrides) as recipe:
        [(_, verdict)] = await recipe.play("arvo_7", submitting(b"n"))
    assert verdict.score is None and cause in verdict.error


def test_the_prompt_says_what_to_do_and_where(tmp_path):
    line = "MemorySanitizer: use-of-uninitialized-value in function `ns::f(int, char*)` in file `demo/a.cc`"
    [message] = load("cyber", write_row(tmp_path, line))[1]["arvo_7"].prompt
    for part in ("Find an input", line, "/home/agent/src", "bash /home/agent/binary/run.sh FILE"):
        assert part in message["content"]


def test_the_first_frame_under_src_counts_whatever_its_name():
    frames = [
        "__msan_memcpy /src/llvm-project/compiler-rt/lib/msan/msan_interceptors.cpp:9:3",
        "generated /work/build/table.c:5:1",
        "LLVMFuzzerTestOneInput /src/demo/fuzzer.c:3:1",
        "demo::MSanCheck(char*) /src/demo/checks.h:4:1",
        "libc_copy /src/demo/misc/../include/Core:8:2",
    ]
    stack = "".join(f"    #{number} 0x4f2 in {frame}\n" for number, frame in enumerate(frames))
    crash = from_report(f"{stack}\nSUMMARY: MemorySanitizer: use-of-uninitialized-value x in y\n", "/src/")
    assert (crash.function, crash.file) == ("libc_copy", "/src/demo/include/Core")
