"""`verl-lite export`: a checkpoint as a Hugging Face folder."""

import argparse
import re
from pathlib import Path

from verl_lite.checkpoint.catalog import Checkpoints, Manifest
from verl_lite.checkpoint.staging import staged
from verl_lite.config.reward_checks import absolute
from verl_lite.errors import UsageError
from verl_lite.observe.run_folder import RunFolder


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="verl-lite export", description="Writes a checkpoint as a Hugging Face folder, and loads that to check it."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's path or URL, or its checkpoints/global_step_N")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a local folder that is new or empty")
    parser.add_argument("--step", metavar="N|best|latest", help="best is by validation score; the default is latest")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the default is what the run computed in; float32 keeps the master weights exact",
    )
    parser.add_argument("--model", metavar="PATH", help="where the run's model.path is now; its weights are not read")
    options = parser.parse_args(arguments)
    if "://" in options.out_dir:
        raise UsageError(f"OUT_DIR: {options.out_dir} is a URL. Export to a local folder, and upload that")
    checkpoints, manifest = _find(str(absolute(options.run_dir)).rstrip("/"), options.step)
    with staged(Path(options.out_dir).expanduser()) as folder:
        from verl_lite.checkpoint.export import export  # after the checks, because it takes seconds

        export(checkpoints.weights_url(manifest.step), manifest.origin, folder, options.dtype, options.model)
    print(f"Step {manifest.step} is in {options.out_dir}")


def _find(url: str, wanted: str | None) -> tuple[Checkpoints, Manifest]:
    if match := re.fullmatch(r"(.*)/checkpoints/global_step_(\d+)", url):
        if wanted not in (None, match[2]):
            raise UsageError(f"--step {wanted}: RUN_DIR already names step {match[2]}")
        url, wanted = match.groups()
    checkpoints = Checkpoints(RunFolder(url, "RUN_DIR"))
    manifest = checkpoints.open(_choose(checkpoints, wanted or "latest"))
    if manifest.step == 0:
        raise UsageError(f"step 0 has no weights: it is from before training, so it is {manifest.origin.model_path}")
    return checkpoints, manifest


def _choose(checkpoints: Checkpoints, wanted: str) -> int:
    url = checkpoints.folder.url
    if not (steps := checkpoints.steps()):
        raise UsageError(f"RUN_DIR: {url} has no checkpoints/global_step_N")
    if wanted not in ("latest", "best"):
        if wanted not in map(str, steps):
            raise UsageError(f"--step {wanted}: {url} has the steps {', '.join(map(str, steps))}, best and latest")
        return int(wanted)
    if (latest := checkpoints.latest_step()) is None:
        raise UsageError(f"RUN_DIR: no save in {url} has finished. If its checkpoint was copied there, give --step N")
    if wanted == "latest":
        return latest
    if (best := checkpoints.best_step()) is None:
        raise UsageError(f"--step best: no trained checkpoint of {url} has a validation score")
    return best
