import pytest

from recipes.music.numerals import in_digits
from recipes.music.prompts import read_row, write_prompt
from recipes.music.rows import TuneRow

BLANK = {"length": "short", "bpm": 0, "meter": "", "nvoice_want": 0}  # The release writes an absent field like this.


@pytest.mark.parametrize(
    ("prompt", "bars"),
    [
        ("A march, 4/4, about 88 bars (three minutes).", (80, 96)),
        ("一首进行曲，4/4拍，篇幅32小节（约一分半）。共2个声部。", (32, 32)),
        ("A 12-bar blues piano piece, about 48 bars.", (44, 52)),
        ("一首12 小节布鲁斯钢琴，篇幅48小节。", (48, 48)),
        ("一首管风琴前奏曲，篇幅４０小节，每小节四拍。", (40, 40)),
        ("Write a thirty-two-bar jig in eight-bar phrases.", (32, 32)),
        ("A hundred and twenty measures, with a cadence every 8 bars.", (120, 120)),
        ("全曲约三十二个小节，前八小节要安静。", (29, 35)),
        ("一百二十小节左右", (108, 132)),
        ("16 to 24 bars", (16, 24)),
        ("Between sixteen and 24 bars.", (16, 24)),
        ("十六到二十四小节", (16, 24)),
        ("At tempo 90 and 16 bars long.", (16, 16)),
        ("At least 24 bars.", (24, 512)),
        ("No more than 24 bars.", (1, 24)),
        ("24 bars or more.", (24, 512)),
        ("不少于24小节", (24, 512)),
        ("A song of 32 bars about the sea.", (32, 32)),
        ("32 bars per voice, with one bar of rest.", (32, 32)),
        ("16 bars, not 32 bars.", (16, 16)),
        ("A 6-bar fanfare, and 30 bars in total.", (30, 30)),
        ("Write two bars of 4/4.", (2, 2)),
        # These do not say how long the whole is.
        ("A 12-bar blues.", (12, 512)),
        ("Two sections of 16 bars.", (16, 512)),
        ("A段8小节，B段16小节。", (8, 512)),
        ("A slow 8-bar opening, and then a fast 16-bar dance.", (8, 512)),
        ("Fill 3/4 bars, with a rest in bar 12.", (8, 512)),
        ("A short jig.", (8, 512)),
    ],
)
def test_the_number_of_bars_comes_from_the_prompt(prompt, bars):
    assert read_row(BLANK, prompt).length == read_row(BLANK | {"length": "long"}, prompt).length == bars


@pytest.mark.parametrize(
    ("prompt", "summary"),
    [
        ("A trio in B-flat major, 96 BPM andante, 6/8, three voices.", "96 6/8 3 Bb major"),
        ("一首升F小调、129 BPM中板、7/8拍的舞曲，共两个声部。", "129 7/8 2 F# minor"),
        ("降E大调，四三拍，每分钟九十拍，四声部", "90 3/4 4 Eb major"),
        ("An A minor air for a single voice, with L:1/8 and Q:3/8=60.", "any any 1 A minor"),
        ("E Dorian, ninety beats per minute, not in 3/4.", "90 any any E dorian"),
        ("In C♯ Minor, ending on a G major chord.", "any any any C# minor"),
        ("At least two voices, and no faster than 120 BPM.", "any any any any"),
        ("Three voices or more, at 90 BPM or slower.", "any any any any"),
        ("A duet in which one voice leads.", "any any any any"),
        ("Two voices at 90 BPM, of which one voice leads.", "90 any 2 any"),
        ("For one voice in G major.", "any any 1 G major"),
        ("共三个声部，第一声部唱旋律，每一个声部都要独立。", "any any 3 any"),
        ("至少两个声部", "any any any any"),
        ("Bb major", "any any any Bb major"),
        ("A major theme. Make it a minor masterpiece.", "any any any any"),
        ("From C major to G major, 3/4 or 6/8, 100-120 BPM, 2 or 3 voices.", "any any any any"),
    ],
)
def test_only_what_is_stated_once_is_checked(prompt, summary):
    row = read_row(BLANK, prompt)
    values = (row.bpm and round(row.bpm), row.meter, row.nvoice_want, row.key)
    assert " ".join(str(value or "any") for value in values) == summary


def test_a_field_settles_what_the_prompt_leaves_open():
    row = read_row({"meter": "4/4", "length": [16, 32]}, "A 7/8 dance, barred in 4/4, of 32 bars.")
    assert (str(row.meter), row.length, row.counts_repeats) == ("4/4", (32, 32), True)


@pytest.mark.parametrize(
    ("field", "value"), [("length", 16), ("bpm", 120), ("meter", "4/4"), ("nvoice_want", 3), ("key", "Gm")]
)
def test_a_field_may_not_contradict_the_prompt(field, value):
    with pytest.raises(ValueError, match=f"the field {field}: .* but the prompt asks for"):
        read_row({field: value}, "32 bars of 3/4 in G major at 90 BPM, for two voices.")


@pytest.mark.parametrize("length", ["short", "long", 24, "1/8"])
def test_a_written_prompt_asks_for_what_its_row_does(length):
    fields = {"length": length, "bpm": 92.5, "meter": "9/8", "nvoice_want": 2, "key": "F#m", "opening": "F A"}
    prompt = write_prompt(TuneRow(**fields), None)
    assert read_row(fields, prompt) == read_row({"opening": "F A"}, prompt) == TuneRow(**fields)


def test_numbers_become_digits():
    assert in_digits("Sixteen, sixty four, one hundred eight, someone often") == "16, 64, 108, someone often"
    assert in_digits("十 十二 二十 一百零八 一百一十六 一百二 两百 八六拍") == "10 12 20 108 116 120 200 6/8拍"
