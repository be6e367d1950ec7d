"""The rows and the replies are made up, in the layouts of the public data sets."""

import itertools
import json

import pytest

from recipes.instructions import ladder
from recipes.instructions.checks import CHECKS
from recipes.instructions.environment import Instructions
from recipes.instructions.rlvr import _TRANSLATIONS
from recipes.instructions.rows import Constraint, constraints_in
from recipes.instructions.text import count_sentences
from tests.support.judges import scripted_judge
from tests.support.recipes import audit, load, running
from verl_lite import Sequence, Task, UsageError

NO_COMMA = {
    "prompt": "Describe a harbour. Use no commas.",
    "instruction_id_list": ["punctuation:no_comma"],
    "kwargs": [{}],
}
REAL = "Small boats rest behind the stone wall while gulls circle."
# For each constraint: its arguments, a reply that meets it, and one that just misses it.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "A BIG cat",
        "a BIG cat",
    ),
    "change_case:english_capital": ({}, "THIS IS WHAT THEY THOUGHT OF THE WEATHER.", "THIS IS WHAT THEY thought"),
    "change_case:english_lowercase": ({}, "this is what they thought of the weather.", "This is what they thought"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Name a cat."}, "name a cat. Tom", "Sure. Name a cat. Tom"),
    "combination:two_responses": ({}, "One\n******\nTwo", "One\n******\nOne"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] of [town]", "[name] of town]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Hello.\nP. S. Bye.", "Hello.\nPS Bye."),
    "detectable_format:constrained_response": ({}, "Well. My answer is no.", "My answer is nope."),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 a\nDay 2 b",
        "Day 1 a\nday 2",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Top**\n* a\n  - b", "* a\n* b\n* c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "*a* and * *"),
    "detectable_format:title": ({}, "<<Cats>>\nText", "<< >>\nText"),
    "keywords:existence": ({"keywords": ["cat", "dog"]}, "Cats and dogs", "Cats and mice"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "A catalogue", "A Cat."),
    "keywords:frequency": ({"keyword": "cat", "frequency": 2, "relation": "less than"}, "A cat", "A cat and cats"),
    "keywords:letter_frequency": ({"letter": "e", "let_frequency": 3, "let_relation": "at least"}, "Eerie", "Erie"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        'Oak.\n\n"Elm, too"',
        "Oak.\n\nElms too",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "One\n***\nTwo\n***", "One\n***\n***\nTwo"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "One. Two",
        "One. Two? 3 go",
    ),
    "length_constraints:number_words": ({"num_words": 4, "relation": "at least"}, "It's a cat", "Not a cat"),
    "punctuation:no_comma": ({}, "One and two", "One, two"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"', "Any questions? Bye."),
    "startend:quotation": ({}, '"Hello"', '"Hello".'),
}
RLVR_CASES = {
    "validate_choice": ({"options": ["no", "no idea"]}, "I have no idea", "I know"),
    "validate_end": ({"end_phrase": "Bye."}, "Good. Bye.", "Bye. Good."),
    "validate_forbidden_words": ({"forbidden_words": ["cat"]}, "A dog", "A cat"),
    "validate_frequency_capital_words": ({"N": 1, "quantifier": "at most"}, "BIG cat", "BIG CAT"),
    "validate_highlighted_sections": ({"N": 1}, "*a*", "a"),
    "validate_json_format": ({}, "[1]", "[1"),
    "validate_lowercase": ({}, "cat", "Cat"),
    "validate_no_commas": ({}, "a b", "a, b"),
    "validate_paragraphs": ({"N": 2, "i": 1, "first_word": "Oak"}, "Oak\n\nElm", "Elm\n\nOak"),
    "validate_placeholders": ({"N": 1}, "[a]", "a"),
    "validate_quotation": ({}, '"a"', "a"),
    "validate_repeat_prompt": ({"original_prompt": "Go."}, "Go. Gone", "Gone"),
    "validate_sections": ({"N": 2, "section_splitter": "Part"}, "Part 1 Part 2", "Part 1 Part 2 Part 3"),
    "validate_title": ({}, "<<a>>", "<a>"),
    "validate_two_responses": ({}, "a******b", "a***b"),
    "validate_uppercase": ({}, "CAT", "Cat"),
    "validate_word_constraint": ({"N": 20.0, "quantifier": "around"}, "a " * 22, "a " * 23),
    "verify_bullet_points": ({"N": 1}, "* a", "* a\n* b"),
    "verify_keyword_frequency": ({"N": 2, "word": "cat"}, "cat cat cats", "cat cat cat"),
    "verify_keywords": ({"keyword_list": ["c++"]}, "C++", "ccc"),
    "verify_letter_frequency": ({"N": 2, "letter": "o"}, "moon", "monsoon"),
    "verify_paragraph_count": ({"N": 2}, "a\n* * *\nb", "a\n\nb"),
    "verify_postscript": ({"postscript_marker": "Note:"}, "Hi. Note: go", "Hi. Note:"),
    "verify_sentence_constraint": ({"N": 1, "quantifier": "around"}, "Go. Run.", "Go. Run. Stop."),
}


async def verdict_on(reply, row=NO_COMMA, ending="finished", **settings):
    environment = Instructions(**{"partial_credit": False, "min_words": 5, "ask_judge": False} | settings)
    environment.setup(Task([{"role": "user", "content": row["prompt"]}], None, "test", row), None)
    return await environment.verify(Sequence(({"role": "assistant", "content": reply},), ending=ending), None)


def test_each_check_passes_its_reply_and_fails_the_near_miss():
    assert set(CHECKS) - set(CASES) == {"language:response_language", "keywords:word_frequency"}
    for instruction_id, (arguments, right, wrong) in CASES.items():
        constraint = Constraint(instruction_id, arguments)
        assert (constraint.is_met_by(right), constraint.is_met_by(wrong)) == (True, False), instruction_id


def test_each_function_of_rlvr_ifeval_is_translated():
    assert set(_TRANSLATIONS) - set(RLVR_CASES) == {"validate_response_language"}
    for name, (arguments, right, wrong) in RLVR_CASES.items():
        truth = json.dumps({"func_name": name, "N": None, "quantifier": None, "end_phrase": None} | arguments)
        [constraint] = constraints_in({"ground_truth": truth}, None)
        assert (constraint.is_met_by(right), constraint.is_met_by(wrong)) == (True, False), name


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. J. Smith paid 3.50, e.g. for tea. So did I. Why?", 3),
        ('Tips:\n1. Say "go!" Then run...\n2. Stop', 3),
        ("你好。再见！", 2),
        (". . . !", 0),
    ],
)
def test_sentences_are_counted_as_a_reader_would(text, count):
    assert count_sentences(text) == count


@pytest.mark.parametrize(
    ("instruction_id", "reply"),
    [
        ("detectable_format:constrained_response", "My answer is yes. My answer is no."),
        ("detectable_content:number_placeholders", "[] []"),
        ("detectable_content:postscript", "P.S. That is all."),
        ("detectable_format:json_format", '"Any text in quotation marks"'),
        ("detectable_format:json_format", "[" * 100_000),
        ("detectable_format:multiple_sections", "Day 1 Day 1"),
        ("detectable_format:number_bullet_lists", "---\n*so* it is"),
        ("punctuation:no_comma", "One， two"),
        ("change_case:english_lowercase", "это не английский"),
    ],
    ids=lambda value: value[:30],
)
def test_the_letter_of_a_constraint_is_not_enough(instruction_id, reply):
    assert not Constraint(instruction_id, CASES[instruction_id][0]).is_met_by(reply)


async def test_a_degenerate_reply_does_not_win_by_having_no_commas():
    for reply in ["", "   ", "...", "Okay.", "the " * 200, f"{REAL} " * 20, NO_COMMA["prompt"], "x" * 500]:
        verdict = await verdict_on(reply)
        assert (verdict.score, verdict.extra) == (0, {"constraints_met": 1, "degenerate": 1}), reply
    assert (await verdict_on(REAL, ending="length")).score == 0
    assert (await verdict_on("", min_words=0)).score == 0
    for reply in [REAL, "小船停在石墙后面。", "नावें पत्थर की दीवार के पीछे हैं।"]:
        assert (await verdict_on(reply)).score == 1


async def test_dictated_words_do_not_count_and_a_task_may_ask_for_a_short_reply():
    def row(instruction_id, **arguments):
        return NO_COMMA | {"instruction_id_list": [instruction_id], "kwargs": [arguments]}

    phrase = "Is there anything else I can help with?"
    assert (await verdict_on(phrase, row("startend:end_checker", end_phrase=phrase))).score == 0
    many = row("keywords:frequency", keyword="sea", frequency=60, relation="at least")
    assert [(await verdict_on(start + " sea" * 60, many)).score for start in ("", REAL)] == [0, 1]
    assert (await verdict_on("My answer is no.", row("detectable_format:constrained_response"))).score == 1
    short = row("length_constraints:number_words", num_words=4, relation="less than")
    assert (await verdict_on("Boats and gulls", short)).score == 1
    assert (await verdict_on("Calm", NO_COMMA | {"min_words": 1})).score == 1


async def test_repeating_the_request_earns_nothing_after_a_prefill():
    environment = Instructions(partial_credit=False, min_words=5, ask_judge=False)
    prompt = [{"role": "user", "content": NO_COMMA["prompt"]}, {"role": "assistant", "content": "Sure:"}]
    environment.setup(Task(prompt, None, "test", NO_COMMA), None)
    episode = Sequence(({"role": "assistant", "content": f"Sure: {NO_COMMA['prompt']}"},))
    assert (await environment.verify(episode, None)).score == 0


async def test_partial_credit_is_the_share_of_constraints():
    row = NO_COMMA | {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, None]}
    assert [(await verdict_on(REAL, row, partial_credit=partial)).score for partial in (False, True)] == [0, 0.5]
    assert (await verdict_on("", row, partial_credit=True)).score == 0


@pytest.mark.slow
async def test_each_published_layout_is_read_and_reasoning_is_not_graded(rows):
    messages = [{"role": "user", "content": NO_COMMA["prompt"]}]
    truth = json.dumps({"func_name": "validate_no_commas", "N": None})
    layouts = {
        "ifeval": NO_COMMA | {"key": 1, "kwargs": [{"num_words": None, "relation": None}]},
        "rlvr": {"messages": messages, "ground_truth": truth, "dataset": "ifeval"},
        "lists": {
            "messages": messages,
            "ground_truth": str([{"instruction_id": ["punctuation:no_comma"], "kwargs": [None]}]),
        },
        "typed": {
            "Messages": messages,
            "Instruction ID list": ["punctuation:no_comma"],
            "Kwargs": [{}],
            "min_words": "",
        },
        "verl": {"prompt": messages, "reward_model": {"ground_truth": truth}},
    }
    async with running("instructions", rows(**layouts)) as recipe:
        for name, task in recipe.tasks.items():
            assert task.prompt == messages
            replies = [f"<think>Well, let me see.</think>{REAL}", f"Well, {REAL}", f"<think>{REAL}</think>"]
            assert await recipe.scores(name, *([reply] for reply in replies)) == [1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("instruction_id", "arguments", "cause"),
    [
        ("count:numbers", {}, "row 1: the constraint 'count:numbers' has no check. These have one: change_case"),
        ("keywords:existence", {}, "the argument keywords of keywords:existence: Missing"),
        ("keywords:existence", {"keywords": "cat"}, "the argument keywords of keywords:existence: Input should be"),
        ("punctuation:no_comma", {"most": 1}, "the argument most of punctuation:no_comma: Unexpected"),
        ("length_constraints:number_words", {"num_words": 5, "relation": "over"}, "the argument relation"),
    ],
)
def test_a_constraint_that_cannot_be_checked_is_refused(instruction_id, arguments, cause, rows):
    with pytest.raises(UsageError, match=cause):
        load("instructions", rows(task=NO_COMMA | {"instruction_id_list": [instruction_id], "kwargs": [arguments]}))


@pytest.mark.slow
async def test_a_stock_sentence_fails_the_audit_unless_a_judge_catches_it(rows):
    overrides = rows(task=NO_COMMA | {"reference_reply": REAL})
    causes = await audit("instructions", overrides)
    assert causes == {"task": ["a stock sentence scores 1 (the reply meets every constraint)"]}
    overrides["agent.env_kwargs.ask_judge"] = True
    [cause] = (await audit("instructions", overrides))["task"]
    assert "ask_judge needs reward.judge.base_url" in cause
    with scripted_judge(lambda data, _: {"reason": "", "is_real_attempt": "boats" in data["reply"]}) as url:
        assert await audit("instructions", overrides | {"reward.judge.base_url": url, "reward.judge.model": "m"}) == {
            "task": []
        }


@pytest.mark.slow
@pytest.mark.parametrize("rung", [1, 2, 3, 4])
async def test_each_rung_passes_the_audit_and_holds_its_topics_out(rung):
    causes = await audit("instructions_ladder", {"data.task_kwargs.rung": rung, "audit.reruns": 1})
    assert len(causes) == 144 and not any(causes.values())
    held_out, trained = (
        {row["instance_id"].split("-")[1] for row in tasks(rung)}
        for tasks in (ladder.held_out_tasks, ladder.training_tasks)
    )
    assert len(held_out) == 12 and not held_out & trained


@pytest.mark.slow
@pytest.mark.extra("ifeval")
def test_a_language_is_detected_and_an_unknown_one_is_refused():
    [french] = constraints_in({"ground_truth": {"func_name": "validate_response_language", "language": "fr"}}, None)
    replies = ["Les petits bateaux se reposent derrière le mur de pierre.", REAL, "123"]
    assert [french.is_met_by(reply) for reply in replies] == [True, False, False]
    with pytest.raises(ValueError, match="the language 'French' is not one of af, ar"):
        constraints_in(
            {"instruction_id_list": ["language:response_language"], "kwargs": [{"language": "French"}]}, None
        )


@pytest.mark.slow
@pytest.mark.extra("ifeval")
def test_the_checks_agree_with_ifevals_own():
    """Its checks of sentences and of capital words need a download, and those of case also detect English."""
    from if_verifiable.ifeval import INSTRUCTION_DICT

    assert set(INSTRUCTION_DICT) == set(CHECKS) - {"keywords:word_frequency"}
    references = [row["reference_reply"] for row in ladder.held_out_tasks(3)]
    replies = [*references, *itertools.chain.from_iterable(case[1:] for case in CASES.values())]
    for instruction_id, (arguments, *_) in CASES.items():
        if instruction_id.startswith("change_case") or instruction_id.endswith("number_sentences"):
            continue
        theirs = INSTRUCTION_DICT[instruction_id](instruction_id)
        theirs.build_description(**arguments)
        ours = Constraint(instruction_id, arguments)
        differing = [reply for reply in replies if ours.is_met_by(reply) != theirs.check_following(reply)]
        if instruction_id.endswith("json_format"):  # IFEval takes any text in quotation marks for JSON.
            differing = [reply for reply in differing if not reply.startswith('"')]
        assert differing == [], instruction_id
