import pytest

from tests.support import environments
from tests.support.agents import call, observations, play

pytestmark = pytest.mark.bubblewrap
FILES = {"agent.env": f"{environments.__file__}:Files", "reward.fn": None, "agent.harness": "files"}


async def test_the_tools_work_on_the_environments_files_and_arguments_stay_text(agent_model):
    odd = "-a $(touch made) `touch made`;.txt"
    steps = [
        (call("glob", pattern="**/*.txt"), "src/sum.txt\n"),
        (call("grep", pattern=r"\+ [0-9]"), "./src/sum.txt:1:12 + 3 = ?\n"),
        (
            call("edit", path="src/sum.txt", old=" ", new=""),
            "Error: `old` occurs 4 times in src/sum.txt, and must occur once.",
        ),
        (call("edit", path="src/sum.txt", old="?", new="15"), "Edited src/sum.txt."),
        (call("write", path=odd, content="a\n$(touch made)\nc\n"), f"Wrote {odd}."),
        (call("read", path=odd, start=2, lines=1), "2\t$(touch made)\n[the file has 3 lines]"),
        (call("glob", pattern=odd), f"{odd}\n"),
        (call("grep", pattern="--version"), "No matches."),
        (call("read", path="made"), "Error: OSError: cat: made: No such file or directory"),
        (call("bash", command="echo no >&2; exit 3"), "no\n[exit code 3]"),
    ]
    sequence, verdict = await play(agent_model(), FILES, *(text for text, _ in steps), "Done")
    assert observations(sequence) == [expected for _, expected in steps] and verdict.score >= 1


async def test_an_endless_loop_a_memory_hog_and_endless_output_each_end_as_an_observation(agent_model, tmp_path):
    (tmp_path / "brief.yaml").write_text("tools: [bash]\ncontext: {max_observation_chars: 100}")
    overrides = {"agent.harness": str(tmp_path / "brief.yaml"), "agent.tool_timeout_s": 3, "sandbox.memory_mb": 100}
    commands = {
        "echo begun; while :; do :; done": "begun\n[killed: over the time limit]",
        "python3 -c 'import time; x = b\"x\" * 2**29; time.sleep(9)'": "[killed: over the memory limit]",
        "yes": "y\ny\n[killed: over the output limit]",
        "a\0b": "[exit code 127]",
        "echo alive": "alive\n",
    }
    sequence, verdict = await play(agent_model(), overrides, *(call("bash", command=c) for c in commands), "Done")
    for observed, expected in zip(observations(sequence), commands.values(), strict=True):
        assert observed.endswith(expected) and len(observed) < 150
    assert verdict.status == "ok" and [sequence.activity.counts[name] for name in ("tool_errors", "tool_timeouts")] == [
        2,
        1,
    ]
