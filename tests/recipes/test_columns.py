import json

import pytest

from tests.support.recipes import load

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap]
CRASH = "AddressSanitizer: heap-buffer-overflow in function `f` in file `src/a.c`"
ROWS = {
    "code": ({"prompt": "Fix it.", "files": {"a.py": ""}, "test_command": "true"}, "verifier_timeout_sec"),
    "cyber": ({"prompt": CRASH, "files": {"a.c": "int x;"}}, "verifier_timeout_sec"),
    "general": ({"prompt": "Do it.", "tests_files": {"test.sh": "dHJ1ZQ=="}}, "verifier_timeout_sec"),
    "music": ({"prompt": "Write a tune."}, "bpm"),
    "visual": ({"prompt": "Draw it.", "reference_html": "<p>a"}, "width"),
}


@pytest.mark.parametrize("recipe", ROWS)
def test_a_column_is_read_as_a_spreadsheet_heads_it_and_an_empty_cell_is_left_out(recipe, tmp_path):
    row, field = ROWS[recipe]
    heading = field.replace("_", " ").title()
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row | {heading: value}) for value in (100, "")))
    _, tasks = load(recipe, {"data.train_files": str(tmp_path / "rows.jsonl")})
    assert [task.extra_info.get(field) for task in tasks.values()] == [100, None]
