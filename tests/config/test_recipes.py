from verl_lite.config import recipes


def test_a_variant_has_the_keys_of_the_recipes_that_it_extends(tmp_path, monkeypatch):
    files = {
        "config": "data: {train_batch_size: 4, val_files: held_out.jsonl}",
        "ladder": "extends: sums\ndata: {train_batch_size: 2}",
        "demonstrations": "extends: sums_ladder\ndata: {val_files: null}",
        "harness": "tools: [bash]",
    }
    (tmp_path / "sums").mkdir()
    for name, text in files.items():
        (tmp_path / f"sums/{name}.yaml").write_text(text)
    monkeypatch.setattr(recipes, "RECIPES_DIR", tmp_path)
    assert recipes.read_recipes.__wrapped__() == {
        "sums": {"data": {"train_batch_size": 4, "val_files": "held_out.jsonl"}},
        "sums_demonstrations": {"data": {"train_batch_size": 2, "val_files": None}},
        "sums_ladder": {"data": {"train_batch_size": 2, "val_files": "held_out.jsonl"}},
    }
