"""The environment of the visual recipe: build a web page, which is scored by its screenshot.

Start reading here. It shows how to use a judge, and how `score_group` compares the episodes of a group. rows.py has
the fields of a row, and rendering.py takes the screenshot. pixels.py compares it with a reference, and judging.py
scores an open design, which has none. shortcuts.py has the cheats that the audit tries.
"""

import asyncio
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from verl_lite import Audit, InfraError, Judge, Sandbox, Sequence, Task, Verdict

from . import judging, pixels, shortcuts
from .rendering import Camera, PageError, delivered_files, files_in_reply
from .rows import MAX_SIDE, PageRow

_RELEASE_WINDOW = {"width": 1440, "height": 900}
_CHINESE = re.compile(r"[\u4e00-\u9fff]")


class Visual:
    """One episode of building a page. Its arguments are `agent.env_kwargs`, which config.yaml explains."""

    row_fields = tuple(PageRow.model_fields)

    def __init__(
        self,
        tools: list[str],
        image: str | None,
        chromium: str,
        page_timeout_s: float,
        max_dist_mb: float,
        reuse_screenshots: bool = False,
    ) -> None:
        if not 0 < max_dist_mb <= 60:  # A sandbox hands over no larger file.
            raise ValueError("agent.env_kwargs.max_dist_mb must be above 0 and at most 60")
        if page_timeout_s <= 0:
            raise ValueError("agent.env_kwargs.page_timeout_s must be above 0")
        self._tools = tools
        self._image = image
        self._max_dist_mb = max_dist_mb
        self._reuse_screenshots = reuse_screenshots
        self._camera = Camera(chromium, page_timeout_s)
        self._reference: bytes | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row and write its prompt. A reference image is relative to `folder`, and sets the window's size."""
        fields: dict[str, Any] = {}
        user_texts = [message["content"] for message in task.prompt if message["role"] == "user"]
        if user_texts:
            fields["problem_statement"] = "\n\n".join(user_texts)
        fields |= task.extra_info
        row = PageRow(**fields)
        if row.reference_image:
            image = row.reference_image
            if not pixels.is_data_url(image):
                image = str(folder / Path(image).expanduser())
            width, height = _size_of_reference(image)
            fields.update(reference_image=image, width=width, height=height)
        elif row.is_open_design and row.is_of_the_release(task.data_source or task.source):
            fields = _RELEASE_WINDOW | fields
        text = PageRow(**fields).prompt
        system = [message for message in task.prompt if message["role"] == "system"]
        return replace(task, prompt=[*system, {"role": "user", "content": text}], extra_info=fields)

    async def setup(self, task: Task, sandbox: Sandbox, judge: Judge | None) -> None:
        """Start the sandbox and get the reference. Whatever scoring needs is checked now, before tokens are spent."""
        row = PageRow(**task.extra_info)
        self._row = row
        if row.is_open_design:
            _required(judge)
        if not row.answer_in_reply:
            is_release = row.is_of_the_release(task.data_source or task.source)
            await sandbox.start(image=self._image if is_release else None, workdir=row.cwd)
            await sandbox.require("tar", "apt install tar")
        if row.is_open_design and _CHINESE.search(row.problem_statement):
            await _require_chinese_font(self._camera, sandbox)
        if not row.reference_html:  # Otherwise rendering the reference checks the browser.
            await self._camera.shoot_trusted(sandbox, "<p>The browser works.")
        self._camera = replace(self._camera, width=row.width, height=row.height, whole_page=row.is_open_design)
        if row.reference_html:
            self._reference = await self._camera.shoot_trusted(sandbox, row.reference_html)
        elif row.reference_image:
            self._reference = await asyncio.to_thread(pixels.read, row.reference_image)
        if self._reference is not None and await asyncio.to_thread(pixels.is_blank, self._reference):
            raise InfraError("the reference is blank")

    def tools(self) -> list[str]:
        """Return the names of the built-in tools that the model gets."""
        return [] if self._row.answer_in_reply else self._tools

    async def verify(self, episode: Sequence, sandbox: Sandbox, judge: Judge | None) -> Verdict:
        """Score the page by its similarity to the reference, or else by the judge's rating of its coverage."""
        shoot = self._camera.shoot_once if self._reuse_screenshots else self._camera.shoot
        try:
            if self._row.answer_in_reply:
                files = files_in_reply(episode.response)
            else:
                files = await delivered_files(sandbox, self._max_dist_mb)
            screenshot = await shoot(sandbox, files)
        except PageError as error:
            return Verdict(0.0, artifacts={"report": str(error)})
        artifacts: dict[str, str | bytes] = {"screenshot": screenshot}
        if await asyncio.to_thread(pixels.is_blank, screenshot):
            return Verdict(0.0, artifacts=artifacts | {"report": "the page is blank"})
        if self._reference:
            score = await asyncio.to_thread(pixels.similarity, screenshot, self._reference)
            return Verdict(score, artifacts=artifacts | {"report": f"the similarity to the reference is {score:.3f}"})
        coverage = await judging.coverage_of(_required(judge), self._row.problem_statement, screenshot)
        artifacts |= {"coverage": str(coverage), "report": f"the coverage of the request is {coverage:g}"}
        return Verdict(judging.reward(coverage), extra={"coverage": coverage}, artifacts=artifacts)

    async def score_group(self, episodes: list[Sequence], task: Task, judge: Judge | None) -> list[float | None]:
        """Return a training group's new scores, after the judge has compared those of its open designs that scored.

        It is called on a new instance without `setup`, so all that it knows comes from the episodes' artifacts.
        """
        scores = [episode.score for episode in episodes]
        designs = {
            index: episode.artifacts
            for index, episode in enumerate(episodes)
            if episode.score and "coverage" in episode.artifacts
        }
        if not designs:
            return scores
        screenshots = [cast(bytes, artifacts["screenshot"]) for artifacts in designs.values()]
        picks = await judging.picks_of(_required(judge), task.extra_info["problem_statement"], screenshots)
        for (index, artifacts), pick in zip(designs.items(), picks, strict=True):
            scores[index] = judging.reward(float(artifacts["coverage"]), pick)
        return scores

    def audit(self) -> Audit:
        """Return the attempts that `verl-lite audit` plays."""
        return shortcuts.for_page(self._row, self._reference)


def _size_of_reference(image: str) -> tuple[int, int]:
    """Return the width and height of a reference image, or raise the ValueError that refuses its row."""
    try:
        width, height = pixels.size_of(pixels.read(image))
    except (OSError, ValueError) as error:
        raise ValueError(f"the field reference_image: {error} ({image:.200})") from None
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"the field reference_image: a side of {image:.200} is above {MAX_SIDE} pixels")
    return width, height


async def _require_chinese_font(camera: Camera, sandbox: Sandbox) -> None:
    """Raise InfraError if two Chinese characters look the same, as the boxes that stand for missing ones do.

    The judge could not read such a page, so a page in the wrong language would score better than a right one.
    """
    if await camera.shoot_trusted(sandbox, "<p>中") == await camera.shoot_trusted(sandbox, "<p>文"):
        raise InfraError("the request is in Chinese, and the browser has no font for it (apt install fonts-noto-cjk)")


def _required(judge: Judge | None) -> Judge:
    if judge is None:
        raise InfraError("a row without a reference is an open design: set reward.judge.base_url to a vision model")
    return judge
