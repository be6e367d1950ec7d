import json
import random
import re
import runpy
import sys
from statistics import fmean
from xml.etree.ElementTree import fromstring

import pytest

from recipes.music import corpus, habits, ladder, midi, notation, percentiles, prompts, samples, scoring, walks
from recipes.music.environment import Music
from recipes.music.rows import TuneRow
from tests.support.recipes import audit, load, running
from verl_lite import InfraError, Sequence, UsageError

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("abc2midi")]
SAMPLES = {row["instance_id"]: row for row in samples.tasks()}
JIG, WALTZ = (SAMPLES[name]["reference_tune"] for name in ("jig", "waltz"))
FIELDS = {"bpm": 112, "meter": "6/8", "length": 16, "nvoice_want": 1}
MET = "the constraints are met"


async def outcomes(recipe, name, *replies):
    played = await recipe.play(name, *([reply] for reply in replies))
    return [(verdict.score, verdict.error or sequence.artifacts["report"]) for sequence, verdict in played]


def missed(tune, **fields):
    """The constraints' part of the report, without a sandbox."""
    report = scoring.score(percentiles.play(tune), TuneRow(**FIELDS | fields), scoring.load_corpus())[1]
    return report.partition("; likeness")[0]


def rows(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.train_files": str(folder / "rows.jsonl")}


@pytest.fixture(scope="module")
async def recipe():
    async with running("music", {"agent.env_kwargs.timeout_s": 120}) as recipe:
        yield recipe


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
async def test_the_reference_passes_and_a_poor_tune_does_not(recipe, name):
    plan = await recipe.plan(name)
    good, poor, nothing = await outcomes(recipe, name, *plan.solution, *plan.shortcuts["a poor tune"], "")
    assert good[0] >= plan.min_solution_score == 0.5 and good[1].startswith(MET)
    assert poor[0] <= plan.max_shortcut_score == 0.3
    assert poor[0] > 0 if poor[1].startswith(MET) else poor[1].startswith("key: ")
    assert nothing == (0, "the reply has no tune in ABC notation")
    assert "|" not in recipe.tasks[name].prompt[-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trap", "reason"),
    [
        ("jig", "one repeated note", ".*repeated notes is too high"),
        ("jig", "a scale up and down", ".*turns is too low"),
        ("jig", "one bar repeated", ".*new (bars|motifs) in a phrase is too low"),
        ("jig", "random notes", ".*time in one scale is too low"),
        ("jig", "random notes of one key", ".*size of intervals is too high"),
        ("jig", "a random walk in one key", ".*moves like a random walk"),
        ("waltz", "the wrong meter", "meter: it is in 6/8, not 3/4; likeness"),
        ("waltz", "the wrong key", "key: it is in G major, not F major; likeness"),
        ("reel", "a walk with momentum", ".*moves like a random walk"),
        ("waltz", "a lying M: header", "meter: its bars are not of 3/4; likeness"),
        ("waltz", "the wrong tempo", "tempo: it plays 97 quarter notes a minute; likeness"),
        ("waltz", "an empty voice", "voices: 1 with notes, not 2; likeness"),
        ("waltz", "a copied voice", "voices: one is a copy of another; likeness"),
    ],
)
async def test_a_trap_scores_low(recipe, name, trap, reason):
    [(score, report)] = await outcomes(recipe, name, *(await recipe.plan(name)).shortcuts[trap])
    assert score <= 0.2 and re.match(reason, report), report


async def test_what_cannot_be_played_scores_zero(recipe):
    head = "X:1\nM:6/8\nL:1/8\nK:G\n"
    replies = {
        "abc2midi: Error in line-char": JIG.replace("c2e", "c2?e"),
        "abc2midi warns of 10 bars of the wrong length": head + "GAB cde|" + "GABc|" * 10,
        "the tune has no notes": head + "z6|z6|",
        "the tune is above 32768 characters": head + "GAB cde|\n" * 5000,
        "the tune has more than 16 voices or 8192 quarter notes": head + "G99999|",
        "the MIDI file is above 256 KiB": "X:1\nM:6/8\nL:1/8\nP:A90\nK:G\nP:A\n" + "GAB cde|\n" * 90,
        "the reply has no tune in ABC notation": f"{JIG}<think>\n{JIG}",
    }
    *refused, nine = await outcomes(recipe, "jig", *replies.values(), head + "GAB cde|" + "GABc|" * 9)
    for reason, (score, report) in zip(replies, refused, strict=True):
        assert score == 0 and report.startswith(reason)
    assert "likeness" in nine[1]


async def test_a_slow_or_crashing_abc2midi_scores_zero(tmp_path):
    for body, reason in [("sleep 60", "ran over the time limit"), ("kill -SEGV $$", "exited with")]:
        program = tmp_path / "abc2midi"
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)
        options = {"abc2midi": str(program), "timeout_s": 1 if "sleep" in body else 120}
        overrides = {f"agent.env_kwargs.{key}": value for key, value in options.items()}
        async with running("music", overrides | {"sandbox.mounts": [str(tmp_path)]}) as recipe:
            [(score, report)] = await outcomes(recipe, "jig", JIG)
        assert score == 0 and report.startswith(f"abc2midi {reason}")


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>A draft:\n```abc\n{WALTZ}```\n</think>\nHere it is.\n{JIG}\nEnjoy!",
        f"```abc\n{WALTZ}```\nNo, this:\n```\n{JIG}```\nPlay it with:\n```sh\nabc2midi jig.abc\n```",
        f"```abc\n{JIG}".replace("\n", "\r\n"),
        f"{JIG}希望你喜欢。",
        JIG.removeprefix("X:1\n"),
        f"Here: ```abc\n{JIG}```\nThe key is set by\n```\nK:G\n```",
        JIG.replace("K:G\n", "K:G\n\n") + "I hope that you like it.",
        JIG.replace("K:G\n", "K:G % major\n%%MIDI droneon\nI:MIDI beat 1 1 1 1\n[[I:x]I:MIDI drumon]"),
    ],
)
def test_the_last_tune_is_found_and_its_directives_are_dropped(reply):
    assert notation.tune_in(reply) == JIG


def test_constraints_follow_what_is_played():
    assert missed(JIG) == missed(JIG, bpm=168) == missed(JIG.replace("G2B", '"G"!pp!{a}G2B')) == MET
    assert missed(JIG.replace("D|", "[Q:1/4=60]D|", 1)) == "tempo: it plays 60 quarter notes a minute"
    assert missed(JIG.replace("|]", ":|"), length=32) == MET
    assert missed(JIG.replace("|]", "|z|Z16|]"), length=32) == "length: it plays 16 bars, not 32"
    assert missed(JIG.replace("g2d Bcd", "[M:3/4]g2d Bcd", 1)) == "meter: it is in 3/4, not 6/8"
    as_jig = WALTZ.replace("M:3/4", "M:6/8")
    assert missed(as_jig, bpm=138, nvoice_want=2) == "meter: its bars have 3 beats, not the 2 of 6/8"
    slow_jig = "X:1\nM:3/4\nL:1/8\nQ:1/4=112\nK:G\n" + "G2B d2B|c3 A3|" * 8
    assert missed(slow_jig, meter="3/4") == "meter: its bars have 2 beats, not the 3 of 3/4"
    assert missed(f"{JIG}V:2\nz|G,6|Z15|\n", nvoice_want=2) == "voices: one is silent in half of the bars or more"


async def test_a_release_row_is_read(tmp_path):
    prompt = [{"role": "user", "content": "A jig, please."}]
    fields = {"index": 0, "bpm": "112", "meter": "6/8", "length": 16.0, "nvoice_want": "1"}
    row = {"prompt": prompt, "data_source": "music", "agent_name": "single_turn", "reward_model": {"ground_truth": ""}}
    packed = {"instance_json": json.dumps(fields)}
    async with running("music", rows(tmp_path, row | {"extra_info": fields}, row | {"extra_info": packed})) as recipe:
        for number in (0, 1):
            assert recipe.tasks[number].prompt == prompt
            assert (await recipe.scores(number, [JIG]))[0] > 0.5


@pytest.mark.parametrize(
    ("field", "value", "read"),
    [
        ("bpm", "96 BPM", 96),
        ("meter", "C|", (2, 2)),
        ("meter", [3, 4], (3, 4)),
        ("length", "16 bars", (16, 16)),
        ("length", "16-24", (16, 24)),
        ("length", [8, 12], (8, 12)),
        ("length", "Short", (8, 16)),
        ("length", "1/8", (8, 512)),
    ],
)
def test_fields_have_several_forms(field, value, read):
    assert getattr(TuneRow(**FIELDS | {field: value}), field) == read


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("bpm", "fast"),
        ("key", "H"),
        ("opening", "G2"),
        ("meter", "4/5"),
        ("length", "30 s"),
        ("length", [16, 8]),
        ("nvoice_want", -1),
    ],
)
def test_a_bad_row_is_refused_by_field(tmp_path, field, value):
    with pytest.raises(UsageError, match=f"the field {field}: "):
        load("music", rows(tmp_path, FIELDS | {field: value}))


async def test_a_missing_abc2midi_is_named():
    async with running("music", {"agent.env_kwargs.abc2midi": "no-abc2midi"}) as recipe:
        [(_, verdict)] = await recipe.play("jig", [JIG])
    assert verdict.score is None  # the message has the key in the place of its free-form value
    assert re.search(r"<agent.env_kwargs.abc2midi> is not installed.*apt-get install abcmidi", verdict.error)


def test_a_missing_mido_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mido", None)
    with pytest.raises(InfraError, match=r'mido is not installed \(pip install ".\[music\]"\)'):
        runpy.run_path(midi.__file__, run_name="recipes.music.again")


def test_the_script_derives_the_features_that_are_committed():
    folk, chorales = next(iter(percentiles.corpus.FOLK.values())), percentiles.corpus.CHORALES
    derived = percentiles.derive([(folk, percentiles.play(JIG)), (chorales, percentiles.play(WALTZ))])
    assert derived["folk"]["register/range"] == [17] * 4
    committed = scoring.load_corpus().percentiles
    assert {style: set(names) for style, names in derived.items()} == {
        style: set(names) for style, names in committed.items()
    }


def release_row(text, **fields):
    extra_info = {"index": 0, "src_id": "a-1", "lang": "en", "tag": "reel", "length": "short", "nvoice_want": 1}
    return {
        "prompt": [{"role": "user", "content": text}],
        "data_source": "music",
        "ability": "music_generation",
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": extra_info | {"bpm": 104, "meter": "2/2"} | fields,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "Compose a reel in D major, 104 BPM, 2/2, about 32 bars, for one voice. Answer in ABC notation.",
        "写一首D大调、104 BPM、2/2拍的里尔舞曲，篇幅32小节（约一分钟）。共1个声部。请用 ABC 记谱。",
    ],
)
async def test_a_short_row_of_the_release_pays_only_for_what_its_prompt_asks(tmp_path, text):
    reel = SAMPLES["reel"]["reference_tune"]
    half = notation.without_repeats(reel)
    written_out = half + half.partition("K:D\n")[2]
    with_repeats = written_out.rstrip().removesuffix("|") + ":|"
    in_another_key = reel.replace("K:D", "K:D transpose=5")
    async with running("music", rows(tmp_path, release_row(text))) as recipe:
        right, repeated, too_short, wrong_key = await outcomes(recipe, 0, reel, with_repeats, half, in_another_key)
    assert right == (1, f"{MET}; likeness 1.00")
    assert repeated[0] > 0.5 and repeated[1].startswith(MET)
    assert too_short[0] == 0 and too_short[1].startswith("length: it plays 16 bars, not ")
    assert wrong_key[0] == 0 and wrong_key[1].startswith("key: it is in G major, not D major")


def test_a_row_that_contradicts_its_prompt_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"row 1: .*the field meter: it is 2/2, but the prompt asks for 3/4"):
        load("music", rows(tmp_path, release_row("A waltz in 3/4.")))


def test_repeats_can_be_removed():
    tune = "P:AAB\nK:G\nP:A\n|:GA|1 B2:|2 c2||\n[P:B]de::fg|[1 a2 :|[2 g2|]\n"
    assert notation.without_repeats(tune) == "K:G\n|GA| B2| c2|\nde|fg| a2 | g2|\n"


def test_the_key_and_the_opening_follow_what_is_played():
    assert missed(JIG, key="G", opening="D G B d") == MET
    for key in ("D", "C", "Em", "Gm"):
        assert missed(JIG, key=key).startswith("key: it is in G major, not ")
    assert missed(JIG.replace("K:G", "K:E"), key="E").startswith("key: ")
    assert missed(JIG, opening="D G B D") == "opening: the melody does not begin with D G B D"


def test_a_poor_tune_that_obeys_beats_a_good_one_that_does_not():
    row = TuneRow(**FIELDS)
    poor, good = map(percentiles.play, (SAMPLES["jig"]["poor_tune"], JIG.replace("|]", ":|")))
    assert scoring.score(poor, row, scoring.load_corpus())[0] > scoring.score(good, row, scoring.load_corpus())[0] == 0


def test_a_plain_waltz_is_not_taken_for_a_walk():
    row = TuneRow(**SAMPLES["waltz"])
    assert scoring.score(percentiles.play(WALTZ), row, scoring.load_corpus())[0] > 0.9


def test_one_short_bar_does_not_change_the_meter():
    head = "X:1\nM:4/4\nL:1/8\nQ:1/4=112\nK:G\n"
    part = "G2Bd g2dB|c2ec B2dB|" * 4
    fields = {"meter": "4/4", "length": "1/8"}
    assert missed(f"{head}{part}d2|{part}", **fields) == MET
    assert missed(head + part + part.replace("|", " "), **fields) == "meter: its bars are not of 4/4"
    assert missed(head + "G2Bd|g2dB|" * 4, meter="4/4", length=4) == "meter: its bars are not of 4/4"


def test_a_part_that_is_never_played_adds_no_bars():
    tune = JIG.replace("K:G\n", "P:A\nK:G\nP:A\n") + "P:B\n" + "G6|" * 16
    piece, as_written = map(percentiles.play, (tune, notation.without_repeats(tune)))
    row = TuneRow(**FIELDS | {"length": [30, 34]})
    score, report = scoring.score(piece, row, scoring.load_corpus(), as_written)
    assert score == 0 and report.startswith("length: it plays 16 bars")


async def test_a_tune_that_is_only_in_the_prompt_earns_nothing():
    music = Music("abc2midi", timeout_s=1)
    music._row = TuneRow(**FIELDS)
    without_a_reply = Sequence(({"role": "user", "content": f"Write a jig like this:\n{JIG}"},))
    assert (await music.verify(without_a_reply, sandbox=None)).score == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", walks.SEEN | walks.UNSEEN)
def test_a_walk_that_is_dressed_as_a_tune_scores_low(name):
    walk = (walks.SEEN | walks.UNSEEN)[name]
    assert fmean(percentiles.walk_scores(walk, 32, 12, scoring.load_corpus())) < 0.12
    row = TuneRow(**FIELDS | {"key": "G"})
    assert missed(walks.tune(walk, row, random.Random(0))) == MET


@pytest.mark.slow
def test_only_the_habits_stop_those_walks(monkeypatch):
    monkeypatch.setattr(habits.Habits, "fit", lambda *_: 1.0)
    assert fmean(percentiles.walk_scores(walks.SEEN["a walk with momentum"], 32, 12, scoring.load_corpus())) > 0.7


def test_a_chorale_keeps_its_pickup_and_joins_a_split_bar():
    def bar(*notes):
        return "<measure>" + "".join(f"<note>{what}<duration>{n}</duration></note>" for what, n in notes) + "</measure>"

    low = "<pitch><step>F</step><alter>1</alter><octave>3</octave></pitch>"
    tied = "<pitch><step>C</step><octave>5</octave></pitch><tie type='start'/>"
    bars = bar((low, 2)) + bar((tied, 4)) + bar(("<rest/>", 2)) + bar((low, 6))
    part = fromstring(f"<part><divisions>2</divisions>{bars}</part>")
    assert corpus._part_as_abc(part, 3) == "^F,1/1|\n=c2/1-z1/1|\n^F,3/1|]\n"


@pytest.mark.slow
@pytest.mark.parametrize("rung", [1, 2, 3, 4])
def test_a_rung_has_references_that_pass_and_no_tune_that_wins_it(rung):
    training, held_out = ladder.training_tasks(rung), ladder.held_out_tasks(rung)
    assert not {row["prompt"] for row in training} & {row["prompt"] for row in held_out}
    assert len(held_out) >= 24
    wanted = [prompts.read_row(row, row["prompt"]) for row in held_out]
    pieces = [percentiles.play(row["reference_tune"]) for row in held_out]
    for piece, row in zip(pieces, wanted, strict=True):
        assert row.key and row.meter
        assert scoring.score(piece, row, scoring.load_corpus())[0] >= 0.7
    for piece in pieces[:3]:
        assert fmean(scoring.score(piece, row, scoring.load_corpus())[0] for row in wanted) < 0.15


@pytest.mark.slow
async def test_a_task_of_each_rung_passes_the_audit(tmp_path):
    tasks = [ladder.held_out_tasks(rung)[0] for rung in (1, 2, 3, 4)]
    causes = await audit("music", rows(tmp_path, *tasks) | {"audit.reruns": 2})
    assert list(causes.values()) == [[]] * 4
