import json

import pytest


@pytest.fixture
def rows(tmp_path):
    def write(**named):
        lines = [json.dumps(row | {"instance_id": name}) for name, row in named.items()]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return {"data.train_files": str(tmp_path / "rows.jsonl"), "audit.reruns": 1}

    return write
