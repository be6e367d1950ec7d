"""The environment of the visual recipe: build a web page, which is scored by its screenshot."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_lite import Audit, InfraError, Judge, Sandbox, Sequence, Task, Verdict

from . import judging, pixels, shortcuts
from .rendering import Camera, PageError, delivered
from .rows import MAX_SIDE, Row

_DELIVER = (
    "Write the page to dist/index.html in the working folder. A browser will open it in a window of {width} x {height} "
    "pixels, offline, so it can load only files in dist/. It must raise no script error."
)
_RELEASE = "webdev"


class Visual:
    def __init__(
        self, tools: list[str], image: str | None, chromium: str, page_timeout_s: float, max_dist_mb: float
    ) -> None:
        if not 0 < max_dist_mb <= 60:  # a sandbox hands over no larger file
            raise ValueError("agent.env_kwargs.max_dist_mb must be above 0 and at most 60")
        if page_timeout_s <= 0:
            raise ValueError("agent.env_kwargs.page_timeout_s must be above 0")
        self._tools, self._image, self._max_dist_mb = tools, image, max_dist_mb
        self._camera = Camera(chromium, page_timeout_s)
        self._reference: bytes | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        asked = [message["content"] for message in task.prompt if message["role"] == "user"]
        fields: dict[str, Any] = ({"problem_statement": "\n\n".join(asked)} if asked else {}) | task.extra_info
        if (row := Row(**fields)).reference_image:
            path = folder / Path(row.reference_image).expanduser()
            try:
                width, height = pixels.size_of(path)
            except OSError as error:
                raise ValueError(f"the field reference_image: {error}") from None
            if max(width, height) > MAX_SIDE:
                raise ValueError(f"the field reference_image: a side of {path} is above {MAX_SIDE} pixels")
            fields.update(reference_image=str(path), width=width, height=height)
            row = Row(**fields)
        text = f"{row.problem_statement.strip()}\n\n{_DELIVER.format(width=row.width, height=row.height)}"
        system = [message for message in task.prompt if message["role"] == "system"]
        return replace(task, prompt=[*system, {"role": "user", "content": text}], extra_info=fields)

    async def setup(self, task: Task, sandbox: Sandbox, judge: Judge | None) -> None:
        self._row = row = Row(**task.extra_info)
        if row.is_open:
            _required(judge)
        is_release = row.docker_image or _RELEASE in (row.dataset_type, task.data_source or task.source)
        await sandbox.start(image=self._image if is_release else None, workdir=row.cwd)
        await sandbox.require("tar", "apt install tar")
        if not row.reference_html:  # rendering that one checks the browser too
            await self._camera.shoot_once(sandbox, "<p>The browser works.")
        self._camera = replace(self._camera, width=row.width, height=row.height, whole_page=row.is_open)
        if row.reference_html:
            self._reference = await self._camera.shoot_once(sandbox, row.reference_html)
        elif row.reference_image:
            self._reference = await asyncio.to_thread(Path(row.reference_image).read_bytes)
        else:
            return
        if await asyncio.to_thread(pixels.is_blank, self._reference):
            raise InfraError("the reference is blank")

    def tools(self) -> list[str]:
        return self._tools

    async def verify(self, episode: Sequence, sandbox: Sandbox, judge: Judge | None) -> Verdict:
        try:
            screenshot = await self._camera.shoot(sandbox, await delivered(sandbox, self._max_dist_mb))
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
        scores = [episode.score for episode in episodes]
        if shown := {n: own.artifacts for n, own in enumerate(episodes) if own.score and "coverage" in own.artifacts}:
            screenshots = [shot for own in shown.values() if isinstance(shot := own["screenshot"], bytes)]
            picks = await judging.picks_of(_required(judge), task.extra_info["problem_statement"], screenshots)
            for (number, artifacts), pick in zip(shown.items(), picks, strict=True):
                scores[number] = judging.reward(float(artifacts["coverage"]), pick)
        return scores

    def audit(self) -> Audit:
        return shortcuts.for_page(self._row, self._reference)


def _required(judge: Judge | None) -> Judge:
    if judge is None:
        raise InfraError("a row without a reference is an open design: set reward.judge.base_url to a vision model")
    return judge
