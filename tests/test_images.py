import asyncio
import base64
import functools
import json
import pickle
from dataclasses import replace

import numpy as np
import PIL.Image
import pyarrow
import pytest
import torch
from pyarrow import parquet

from tests.learner.test_splitting import own_share
from tests.storage.test_export import export, gap, save
from tests.support.agents import TASK, Script, agent_config, call, stage
from tests.support.engines import request, running_engine, sync
from tests.support.episodes import ids, row_of, sequence_of, turn
from tests.support.models import END
from tests.support.ranks import on_ranks, whole
from tests.support.seeing import picture, plain_row_logprobs, plain_seeing_model, save_seeing_model
from tests.support.trainers import trainer_for
from verl_lite.agent.endpoint_model import _outgoing
from verl_lite.agent.journal import Journal
from verl_lite.agent.spec import AgentSpecs
from verl_lite.agent.token_model import GenerationSpec, TokenModel, complete_turn
from verl_lite.agent.tools.mcp_results import read_block
from verl_lite.chat.template import ChatTemplate
from verl_lite.core.errors import UsageError
from verl_lite.core.images import Image
from verl_lite.core.partial import Observation, PartialEpisode, Turn
from verl_lite.core.trajectory import Completion, Draw, Episode, Sample, Segment
from verl_lite.learner.rows import rows_of
from verl_lite.metrics.episode_log import episode_fields
from verl_lite.preflight.workload import load_workload
from verl_lite.rollout.protocol import Sampling
from verl_lite.storage.group_files import pack_group, unpack_group

A, B = Image.of(picture(0)), Image.of(picture(1))
LOOK = {"agent.tools": [f"{__file__}:look"]}
each_model = pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])


def look() -> list[str | PIL.Image.Image]:
    """Shows the screen."""
    return ["The screen:", picture(1), f"Not these: <image> {A} \ufdd1{A}"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda kind: save_seeing_model(kind, tmp_path_factory.mktemp(kind)))


def prompt_with(path, *images):
    chat = ChatTemplate(agent_config(path).model, {})
    messages = [{"role": "user", "content": f"What is {' + '.join(images)}?", "images": images}]
    return chat.segment(chat.text(chat.adapt(messages), []), {image: image for image in images})


def row_after(prompt, advantage=1.0):
    return rows_of(sequence_of(prompt, turn(ids(40, 50, 60))), advantage, 1.0)[0]


@pytest.mark.slow
@each_model
@pytest.mark.parametrize(
    "name", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.extra("torchvision")])]
)
async def test_new_weights_reach_the_engine_and_the_export(name, kind, seeing, one_rank, tmp_path):
    trainer = trainer_for(path := seeing(kind), {"actor.optim.lr": 1e-2})
    prompts = [prompt_with(path, *images) for images in ([A], [B], [A], [B, A], [])]
    assert np.array_equal(prompts[0].token_ids, prompts[1].token_ids)
    # An earlier turn sampled the image token.
    prompts.append(
        replace(prompts[0], token_ids=np.append(prompts[0].token_ids, ids(trainer.lm.config.image_token_id)))
    )
    is_bf16 = (name, kind) == ("vllm", "qwen3_5")  # vLLM's CPU kernels for linear attention take nothing else.
    options = {"kv_cache_memory_bytes": 2**26}
    async with running_engine(name, path, {"rollout.engine_kwargs": options}, takes_images=True) as engine:
        for version in (0, 1):
            asked = [replace(request(p.token_ids, 4, temperature=1.0), images=p.images, wave=6) for p in prompts]
            turns = await asyncio.gather(*map(engine.generate, asked))
            pairs = zip(prompts, turns, strict=True)
            rows = [rows_of(sequence_of(p, Segment(t.token_ids, t.sampled)), 1.0, 1.0)[0] for p, t in pairs]
            for row, logprobs in zip(rows, trainer.logprobs(rows), strict=True):
                np.testing.assert_allclose(row.sampled.logprobs, logprobs, atol=0.15 if is_bf16 else 1e-4)
            assert not np.allclose(rows[0].sampled.logprobs, rows[1].sampled.logprobs, atol=1e-3)
            assert trainer.update([rows], version)["actor/grad_norm"] > 0
            await engine.pause()
            await engine.fill_with_nan()
            await sync(engine, name, trainer, version + 1)
    save(trainer, tmp_path, path)
    model, row = plain_seeing_model(export(tmp_path, tmp_path / "out")), row_after(prompts[3])
    np.testing.assert_allclose(plain_row_logprobs(model, row).detach(), trainer.logprobs([row])[0], atol=1e-4)


async def test_mimo_goes_from_sampling_to_an_export(model_path, one_rank, tmp_path):
    trainer, prompt = trainer_for(path := model_path("mimo_v2_flash")), ids(*range(10, 20))
    async with running_engine("torch", path) as engine:
        for version in (0, 1):
            row = row_of(prompt, await engine.generate(request(prompt)), advantage=1.0, weight=1.0)
            assert trainer.update([[row]], version)["train_infer_diff/max_abs"] < 1e-4
            await sync(engine, "torch", trainer, version + 1)
    logprobs = save(trainer, tmp_path, path)
    assert gap(export(tmp_path, tmp_path / "out"), logprobs) < 1e-4


def gradients(cases, settings=None):
    results = []
    for path, rows in cases:
        trainer = trainer_for(path, settings)
        trainer.accumulate(own_share(trainer, rows), lambda batch, logprobs, _: logprobs.sum())
        results.append({name: whole(parameter.grad) for name, parameter in trainer.trained.items()})
    return results


@pytest.mark.slow
def test_an_image_may_lie_across_the_ranks_that_split_its_row(seeing, one_rank, tmp_path):
    path = seeing("qwen3_5")
    cases = [(path, [row_after(prompt_with(path, *images)) for images in ([A], [], [B, A], [B], [A])])]
    [split] = on_ranks(3, tmp_path, gradients, cases, {"actor.context_parallel_size": 3})[0]
    torch.testing.assert_close(split, gradients(cases)[0], atol=2e-4, rtol=1e-3)


@pytest.mark.slow
def test_the_gradient_is_the_oracles_though_a_rank_has_no_image(seeing, one_rank, tmp_path):
    paths = seeing("idefics3"), seeing("qwen3_5")
    cases = [(path, [row_after(prompt_with(path, *images)) for images in ([A], [], [B, A], [], [B])]) for path in paths]
    found = zip(gradients(cases), on_ranks(2, tmp_path, gradients, cases)[0], strict=True)
    for (path, rows), results in zip(cases, found, strict=True):
        model = plain_seeing_model(path)
        sum(plain_row_logprobs(model, row).sum() for row in rows).backward()
        expected = {n: p.grad for n, p in model.named_parameters() if not (".vis" in n or ".connector." in n)}
        for result in results:
            torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)


async def test_an_episode_holds_each_image_once_and_resumes_from_its_journal(seeing):
    task = replace(TASK, prompt=[{"role": "user", "content": f"{A}?", "images": (A,)}])
    async with stage(seeing("idefics3"), LOOK) as running:
        chat, [image_id] = running.chat, running.chat.encode("<image>")
        replies = [image_id, *chat.encode(call("look")), END], "Done."
        played = await running.play_group(replies, replies, task=task)
        [context] = (sequence := played[0][0]).contexts
        assert [span.image for span in context.images()] == [A, B]
        assert (context.token_ids() == image_id).sum() == 2 * 12 + 1

        journal, first = Journal(), context.segments[1]
        journal.next_turn(context.segments[0].token_ids, context.segments[0].images)
        turns = (Turn(journal._turns[0][0], Completion(first.token_ids, first.sampled, "stop")),)
        partial_episode = PartialEpisode(turns, (Observation(sequence.messages[2]["content"], images=(B,)),))
        journal, script = Journal(pickle.loads(pickle.dumps(partial_episode))), Script(chat, ["Done."])
        model = TokenModel(GenerationSpec(chat, script.generate, Sampling(), 4000, 9000), 0, journal)
        await running.runner.run_group(
            task, running.agent_spec.training_harnesses[0], [model], training=True, journals=[journal]
        )
        assert [request.images for request in script.requests] == [context.images()]

    async def aborting(asked):
        seen.append(asked.images)
        return Completion(ids(7), turn(ids(7)).sampled, "abort" if len(seen) == 1 else "stop")

    seen = []
    await complete_turn(aborting, script.requests[0])
    assert seen == [context.images()] * 2

    packed = pack_group(Sample(Draw(0, 0, "default"), tuple(Episode.of(s, verdict, s) for s, verdict in played)))
    assert (packed.count(A.data), packed.count(B.data)) == (1, 1)
    assert unpack_group(packed).episodes[1].payload.contexts[0].images()[1].image is B
    logged = json.dumps(episode_fields(*played[0]))
    assert B in logged
    assert len(logged) < 1500
    *_, result, with_image = _outgoing(list(sequence.messages[:3]))
    assert "images" not in result
    assert with_image["content"] == [{"type": "image_url", "image_url": {"url": B.data_url()}}]


def workload_of(path, file, overrides=None):
    config = agent_config(path, {"data.train_files": str(file), "data.max_response_length": 9} | (overrides or {}))
    return load_workload(AgentSpecs(config), ChatTemplate(config.model, {}), training=True)


def test_each_form_of_an_image_gives_the_same_prompt(seeing, tmp_path):
    (tmp_path / "a.png").write_bytes(A.data)
    forms = [{"image": "a.png"}, {"url": f"file://{tmp_path}/a.png"}, {"image_url": {"url": A.data_url()}}]
    contents = [[{"type": "image"} | form, {"type": "text", "text": "?"}] for form in forms]
    rows = [{"prompt": [{"role": "user", "content": content}], "answer": 1} for content in contents]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    row = {"prompt": "<image>?", "images": [{"bytes": A.data, "path": "gone.png"}], "answer": 1}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    dataset = workload_of(seeing("qwen3_5"), tmp_path / "rows.*").dataset
    assert [task.prompt for task in dataset.train] == [[{"role": "user", "content": f"{A}?", "images": (A,)}]] * 4
    assert dataset.has_images
    assert (
        dataset.longest_prompt
        == len(ChatTemplate(agent_config(seeing("qwen3_5")).model, {}).render([{"role": "user", "content": "?"}])) + 9
    )
    assert read_block(type("Block", (), {"type": "image", "data": base64.b64encode(A.data)}))[0] is A


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"prompt": "<image>", "images": [A.data_url()]}, {}, "row 1.* cannot see images"),
        ({"prompt": "?"}, LOOK, "the tool look returns images, and .* cannot see"),
        ({"prompt": "?", "images": [A.data_url()]}, {}, "0 <image> placeholders, and the field images has 1"),
        ({"prompt": "<image>", "images": ["gone.png"]}, {}, "row 1.* cannot read the image gone.png"),
    ],
)
def test_an_image_that_would_be_lost_is_refused(row, overrides, message, model_path, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"answer": 1}))
    with pytest.raises(UsageError, match=message):
        workload_of(model_path("dense"), tmp_path / "rows.jsonl", overrides)


@pytest.mark.slow
def test_the_teacher_of_a_program_must_see_if_the_policy_can(seeing, agent_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "What is 7 + 8?", "answer": 1}))
    sighted, blind = seeing("qwen3_5"), agent_model()

    def load(policy, teacher, engine="auto"):
        keys = {"agent.command": "true", "agent.sandbox": "none", "distill.teacher": str(teacher)}
        return workload_of(policy, tmp_path / "rows.jsonl", keys | {"rollout.name": engine})

    with pytest.raises(UsageError, match=r"distill\.teacher: agent\.command may send images"):
        load(sighted, blind)
    assert load(sighted, sighted).dataset.has_images
    assert not load(blind, blind).dataset.has_images and not load(sighted, blind, "vllm").dataset.has_images


def test_in_a_mix_only_the_teacher_of_the_source_with_images_must_see(seeing, agent_model, tmp_path):
    rows = {"pictures": {"prompt": "<image>?", "images": [A.data_url()]}, "words": {"prompt": "What is 7 + 8?"}}
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row | {"answer": 1}))

    def load_with_teachers(**teachers):
        sources = {
            name: {"files": str(tmp_path / f"{name}.jsonl"), "distill": {"teacher": str(teacher)}}
            for name, teacher in teachers.items()
        }
        return workload_of(sighted, None, {"data.train_files": None, "data.sources": sources})

    sighted, blind = seeing("qwen3_5"), agent_model()
    assert load_with_teachers(pictures=sighted, words=blind).dataset.has_images
    with pytest.raises(UsageError, match=r"data\.sources\.pictures: distill\.teacher: a prompt has an image"):
        load_with_teachers(pictures=blind, words=sighted)

    # The images of one source load the tower, so those of another's program would reach its teacher too.
    program = {"agent": {"command": "true", "sandbox": "none"}, "distill": {"teacher": str(blind)}}
    sources = {name: {"files": str(tmp_path / f"{name}.jsonl")} for name in rows}
    sources["words"] |= program
    with pytest.raises(UsageError, match=r"data\.sources\.words: distill\.teacher: agent\.command may send images"):
        workload_of(sighted, None, {"data.train_files": None, "data.sources": sources, "rollout.name": "vllm"})
