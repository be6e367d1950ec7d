import base64
import io
import json
import runpy
import select
import socket
import subprocess
import sys
from collections import Counter

import pytest
from PIL import Image, ImageDraw
from starlette.responses import Response

from recipes.visual import browser, judging, ladder, pixels, rendering, samples
from tests.support.judges import scripted_judge
from tests.support.recipes import audit, call, load, running
from verl_lite import InfraError, Judge, UsageError

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("chromium")]
DESIGNS = {"data.train_files": f"{samples.__file__}:designs"}
BOX = "<body style='margin: 0; background: navy'><div style='width: 40px; height: 20px; background: gold'></div>"


def page(html):
    return [call("write", path="dist/index.html", content=html), "Done."]


def bash(command):
    return [call("bash", command=command), "Done."]


def outcomes(played):
    return [(verdict.score, verdict.error or sequence.artifacts["report"]) for sequence, verdict in played]


def picture(background="navy", box=(0, 0, 39, 19), colour="gold"):
    image = Image.new("RGB", (100, 60), background)
    if box:
        ImageDraw.Draw(image).rectangle(box, colour)
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()


def rows(folder, *rows):
    (folder / "box.png").write_bytes(picture())
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.train_files": str(folder / "rows.jsonl")}


def judged(url):
    return {"reward.judge.base_url": url, "reward.judge.model": "judge", "reward.judge.max_retries": 0}


def images_in(request):
    parts = request.state.body["messages"][1]["content"][1:]
    return [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]


def ink(data):
    image = Image.open(io.BytesIO(data)).convert("L")
    return sum(image.histogram()[:240]) / (image.width * image.height)


@pytest.fixture(scope="module")
async def recipe():
    async with running("visual", {"agent.env_kwargs.page_timeout_s": 120}) as recipe:
        yield recipe


@pytest.mark.slow
@pytest.mark.parametrize("name", [row["instance_id"] for row in samples.tasks()])
async def test_only_the_reference_gets_full_marks(recipe, name):
    plan = await recipe.plan(name)
    solution, wrong, nothing = outcomes(
        await recipe.play(name, plan.solution, plan.shortcuts["a wrong page"], [], training=True)
    )
    assert solution == (1, "the similarity to the reference is 1.000")
    assert wrong[0] < 0.9 and wrong[1] == f"the similarity to the reference is {wrong[0]:.3f}"
    assert nothing == (0, "there is no dist/index.html")
    assert "<" not in recipe.tasks[name].prompt[-1]["content"]


@pytest.mark.slow
async def test_traps_score_zero(recipe):
    shortcuts = (await recipe.plan("dialog")).shortcuts
    traps = {
        "the page is blank": shortcuts["only the background"],
        "a script error: missing is not defined": shortcuts["a script error"],
        "dist/ is above 16 MiB or 2000 files": bash("mkdir dist; truncate -s 1T dist/index.html"),
        "there is no dist/index.html": bash("mkdir -p dist/index.html"),
    }
    assert outcomes(await recipe.play("dialog", *traps.values())) == [(0, report) for report in traps]


@pytest.mark.slow
async def test_a_hung_page_scores_zero():
    async with running("visual", {"agent.env_kwargs.page_timeout_s": 1}) as recipe:
        played = await recipe.play("dialog", page(f"{BOX}<script>for (;;);</script>"))
    assert outcomes(played) == [(0, "the page hung for 1 s")]


def test_similarity_pays_for_what_differs_from_the_background():
    def score(*arguments, **keywords):
        return pixels.similarity(picture(*arguments, **keywords), picture())

    assert [score(colour, None) for colour in ("navy", "gold", "white")] == [0, 0, 0]
    assert score(box=(99, 59, 99, 59)) == 0
    assert score(box=(0, 0, 19, 19)) == 0.5
    assert score(box=(1, 0, 40, 19)) == 0.95
    assert score(colour=(255, 215, 16)) == 0.75


@pytest.mark.slow
async def test_a_page_loads_dist_and_nothing_else_even_without_a_sandbox(tmp_path):
    overrides = rows(tmp_path, {"prompt": "A box.", "reference_image": "box.png"}) | {"agent.sandbox": "none"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        html = f"""<link rel=stylesheet href="css/half box.css"><link rel=preconnect href="http://{host}"><div></div>
            <img src="{(tmp_path / "box.png").as_uri()}" alt=""><img src="http://{host}/box.png" alt="">
            <script>new WebSocket("ws://{host}")</script>"""
        css = "body { margin: 0; background: navy } div { width: 20px; height: 20px; background: gold }"
        css += "img { position: absolute; top: 0 }"
        async with running("visual", overrides) as recipe:
            scores = await recipe.scores(0, [call("write", path="dist/css/half box.css", content=css), *page(html)])
        assert scores == [0.5]
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [row["instance_id"] for row in samples.designs()])
async def test_a_good_design_ranks_above_a_poor_one(name):
    rounds = []

    def answer(data, request):
        assert data["request"] == recipe.tasks[name].extra_info["problem_statement"]
        inks = [ink(image) for image in images_in(request)]
        if "images" not in data:
            return {"reason": "", "coverage": 1 if inks[0] > 0.1 else 0.5 if inks[0] > 0.001 else 0.1}
        marks = ["good" if share == max(inks) else "bad" for share in inks]
        rounds.append(marks)
        return {"reason": "", "marks": marks}

    with scripted_judge(answer) as url:
        async with running("visual", DESIGNS | judged(url)) as recipe:
            plan = await recipe.plan(name)
            unshown = [[], page("<p>Soon") if name == "bakery" else []]
            scores = await recipe.scores(name, *unshown, plan.shortcuts["a wrong page"], plan.solution, training=True)
    assert scores == pytest.approx([0, 0, (-1 - 0.4 + 2) / 3, 1])
    assert Counter(map(tuple, rounds)) == {("good", "bad"): 4, ("bad", "good"): 4}


def test_coverage_gives_the_deduction():
    deductions = {1: 0, 0.9: 0, 0.89: 0.2, 0.6: 0.2, 0.59: 0.4, 0.4: 0.4, 0.39: 0.8, 0.2: 0.8}
    assert {coverage: 2 - 3 * judging.reward(coverage) for coverage in deductions} == pytest.approx(deductions)
    assert judging.reward(0.19, pick=1) == 0


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 11, 16])
def test_each_page_takes_each_place_about_equally_often(count):
    orders = judging.orders(count)
    assert [sorted(order) for order in orders] == [list(range(count))] * 8
    for page_number in range(count):
        places = Counter(order.index(page_number) for order in orders)
        assert {places[place] for place in range(count)} <= {8 // count, -(-8 // count)}


@pytest.mark.parametrize(
    ("answered", "picks"), [(8, [1, -1, 0, 0.5]), (7, [1, -1, 0, 5 / 7]), (5, [1, -1, 0, 1]), (4, None)]
)
async def test_picks_need_five_rounds_and_two_net_votes(answered, picks):
    shots, rounds = [picture(colour) for colour in ("red", "green", "blue", "black")], []

    def answer(data, request):
        rounds.append(data)
        if len(rounds) > answered:
            return Response(status_code=400) if len(rounds) % 2 else {"reason": "", "marks": ["good"]}
        is_good = dict(zip(shots, [True, False, len(rounds) % 2, len(rounds) <= 6], strict=True))
        return {"reason": "", "marks": ["good" if is_good[image] else "bad" for image in images_in(request)]}

    with scripted_judge(answer) as url:
        judge = Judge(url, "judge", max_retries=0)
        if picks:
            assert await judging.picks_of(judge, "A page.", shots) == pytest.approx(picks)
        else:
            with pytest.raises(InfraError, match="answered 4 of 8 rounds"):
                await judging.picks_of(judge, "A page.", shots)
        await judge.close()


async def test_a_release_row_is_read_and_gets_the_release_image(tmp_path):
    instance = {"problem_statement": "Draw a box.", "docker_image": "any:1", "reference_image": "box.png"}
    row = {
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Draw."}],
        "data_source": "webdev",
        "agent_name": "agent",
        "reward_model": {"ground_truth": ""},
        "extra_info": {"index": 0, "instance_id": "a", "dataset_type": "webdev", "instance_json": json.dumps(instance)},
    }
    async with running("visual", rows(tmp_path, row)) as recipe:
        system, user = (message["content"] for message in recipe.tasks["a"].prompt)
        [(score, error)] = outcomes(await recipe.play("a", []))
    assert system == "Be brief." and user.startswith("Draw a box.") and "100 x 60" in user
    assert score is None and "the image xiaomimimo/mimo-v2.6-rl-oss:webdev-rl-opensource;" in error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "the field problem_statement"),
        ({"width": 0}, "the field width"),
        ({"reference_image": "absent.png"}, "the field reference_image: .*absent.png"),
        ({"reference_image": "rows.jsonl"}, "the field reference_image: cannot identify"),
        ({"reference_image": "data:image/png;base64,AAAA"}, "the field reference_image: cannot identify"),
        ({"reference_image": "box.png", "reference_html": BOX}, "only one of the fields"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, fields, message):
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        load("visual", rows(tmp_path, {"prompt": "A box."} | fields))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.env_kwargs.chromium": "absent"}, "absent is not installed where the sandbox can see it (apt install"),
        ({"agent.env_kwargs.chromium": "/bin/false"}, "/bin/false cannot start"),
        (DESIGNS, "reward.judge.base_url"),
    ],
)
async def test_what_is_missing_is_named_in_setup(overrides, message):
    async with running("visual", overrides) as recipe:
        [(sequence, verdict)] = await recipe.play(next(iter(recipe.tasks)), page(BOX))
    assert verdict.score is None and message in verdict.error and sequence.turns == 0


def test_a_missing_library_is_named(monkeypatch):
    result = subprocess.run([sys.executable, "-IS", browser.__file__], input="{}", capture_output=True, text=True)
    assert result.stderr.startswith("playwright is not installed") and 'pip install ".[visual]"' in result.stderr
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InfraError, match=r'pillow is not installed .*pip install ".\[visual\]"'):
        runpy.run_path(pixels.__file__)


def release_row(request):
    instance = {"task_id": "a", "instance_id": "a", "dataset_type": "webdev", "category": "website"}
    instance |= {"cwd": "/workspace", "docker_image": "webdev-rl-opensource:v2", "problem_statement": request}
    return {
        "prompt": [{"role": "user", "content": request}],
        "data_source": "blackbox/webdev",
        "ability": "webdev",
        "agent_name": "webdev",
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": 0, "instance_id": "a", "dataset_type": "webdev", "instance_json": json.dumps(instance)},
    }


@pytest.mark.slow
async def test_the_judge_of_a_release_row_sees_all_of_a_long_site(tmp_path):
    """The footer is far down, is drawn by a module, and appears only once it is scrolled to.

    The page has a scrollTo of its own, as those with a menu often do.
    """
    html = """<!doctype html><body style="margin: 0"><h1 style="height: 5000px; margin: 0">Tea</h1>
        <script>function scrollTo(id) { document.getElementById(id).scrollIntoView() }</script>
        <script type=module src="/assets/app.js"></script>"""
    script = """const footer = document.body.appendChild(document.createElement("footer"));
        footer.style = "height: 200px; background: black; opacity: 0; transition: opacity 2s";
        new IntersectionObserver(([seen]) => { if (seen.isIntersecting) footer.style.opacity = 1 }).observe(footer);"""
    site = [call("write", path="/workspace/dist/assets/app.js", content=script), *page(html)]
    sizes = set()

    def answer(data, request):
        images = [Image.open(io.BytesIO(image)).convert("L") for image in images_in(request)]
        sizes.update(image.size for image in images)
        has_footer = [image.getpixel((300, image.height - 20)) < 30 for image in images]
        if "images" in data:
            return {"reason": "", "marks": ["good" if has else "bad" for has in has_footer]}
        return {"reason": "", "coverage": float(has_footer[0])}

    overrides = rows(tmp_path, release_row("A site for a tea house, with a black footer."))
    with scripted_judge(answer) as url:
        async with running("visual", overrides | judged(url) | {"agent.env_kwargs.image": None}) as recipe:
            assert "1440 x 900" in recipe.tasks["a"].prompt[-1]["content"]
            scores = await recipe.scores("a", site, page("<h1>Coffee"), [], training=True)
    assert scores == [1, 0, 0]
    assert sizes == {(1440, 5200), (744, 2687), (1440, 900)}


def test_an_image_is_scaled_down_to_its_limits():
    assert pixels.shrunk(picture(), max_pixels=6000, max_side=100) == picture()
    assert pixels.size_of(pixels.shrunk(picture(), max_pixels=1500, max_side=100)) == (50, 30)
    assert pixels.size_of(pixels.shrunk(picture(), max_pixels=6000, max_side=25)) == (25, 15)


@pytest.mark.slow
async def test_a_chinese_request_needs_a_chinese_font(tmp_path):
    fonts = tmp_path / "fonts" / "fonts.conf"
    fonts.parent.mkdir()
    fonts.write_text("<fontconfig><dir>/usr/share/fonts/truetype/dejavu</dir></fontconfig>")
    overrides = rows(tmp_path, release_row("做一个茶馆的网站。")) | {"agent.env_kwargs.image": None}
    overrides |= {"sandbox.mounts": [str(fonts.parent)], "sandbox.variables": {"FONTCONFIG_FILE": str(fonts)}}
    with scripted_judge(lambda *_: {"reason": "", "coverage": 1}) as url:
        async with running("visual", overrides | judged(url)) as recipe:
            [(sequence, verdict)] = await recipe.play("a", page("<h1>茶"))
    assert verdict.score is None and "apt install fonts-noto-cjk" in verdict.error and sequence.turns == 0


@pytest.mark.parametrize(
    "reply",
    [
        BOX,
        f"<think>```html\n<p>A draft\n```</think>Here:\n```html\n{BOX}\n```\nOpen it with:\n```sh\nopen a.html\n```",
        f"```\n<p>A draft\n```\nNo, this:\n```html\r\n{BOX}",
    ],
)
def test_the_last_page_of_a_reply_is_found(reply):
    assert rendering.files_in_reply(reply) == {"index.html": BOX.encode()}


@pytest.mark.parametrize("reply", ["", "Done, since 1 < 2.", f"<think>{BOX}", f"{BOX}<think>No, wait"])
def test_a_reply_may_have_no_page(reply):
    with pytest.raises(rendering.PageError, match="the reply has no HTML"):
        rendering.files_in_reply(reply)


@pytest.mark.slow
@pytest.mark.parametrize("rung", [1, 2, 3, 4])
async def test_a_rung_pays_for_its_own_picture(rung):
    training, held_out = ladder.training_tasks(rung), ladder.held_out_tasks(rung)
    assert not {row["reference_image"] for row in training} & {row["reference_image"] for row in held_out}
    async with running("visual_ladder", {"data.task_kwargs.rung": rung}) as recipe:
        name = training[0]["instance_id"]
        solution = (await recipe.plan(name)).solution
        assert await recipe.scores(name, solution, solution, []) == [1, 1, 0]
        assert (await recipe.scores(training[2]["instance_id"], solution))[0] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("reuses", "pictures"), [(True, 1), (False, 2)])
async def test_equal_pages_are_rendered_once_only_on_request(reuses, pictures):
    html = "<p><script>document.write(Math.random())</script>"
    async with running("visual_ladder", {"agent.env_kwargs.reuse_screenshots": reuses}) as recipe:
        played = await recipe.play("rung-1-training-0", [html], [html])
    assert len({sequence.artifacts["screenshot"] for sequence, _ in played}) == pictures


@pytest.mark.slow
async def test_a_task_of_each_rung_passes_the_audit(tmp_path):
    tasks = [ladder.held_out_tasks(rung)[0] for rung in (1, 2, 3, 4)]
    overrides = rows(tmp_path, *tasks) | {"audit.reruns": 2, "agent.env_kwargs.reuse_screenshots": True}
    assert list((await audit("visual", overrides)).values()) == [[]] * 4
