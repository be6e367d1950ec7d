"""Tiny teachers that each have one thing to say, a student that says either at random, and a source for each."""

import json

import torch
from transformers import AutoTokenizer

from tests.support.models import plain_model

SAYINGS = {"left": "The answer is 11", "right": "What is 77 + 77?"}


def transcript(source, number, saying=None):
    return [
        {"role": "user", "content": f"{source} {number}"},
        {"role": "assistant", "content": saying or SAYINGS[source]},
    ]


def save_taught(path, sayings, folder):
    """The model at `path`, taught in plain torch to give these sayings to the prompts of both sources."""
    model, tokenizer = plain_model(path), AutoTokenizer.from_pretrained(path)
    cases = [(source, i, saying) for source in SAYINGS for saying in sayings for i in range(4)]
    dialogues = [start + transcript(*case) for case in cases for start in ([], transcript(*case[:2]))]
    rows = [torch.tensor(tokenizer.apply_chat_template(own, return_dict=False)) for own in dialogues]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(40):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_student(path, folder):
    return save_taught(path, SAYINGS.values(), folder)


def source_keys(student, source, folder, *, prefixes):
    rows = [{"prompt": f"{source} {i}", "messages": transcript(source, i) * 2} for i in range(4)]
    (file := folder / f"{source}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = {"files": str(file), "distill.teacher": save_taught(student, [SAYINGS[source]], folder / source)}
    return {f"data.sources.{source}.{key}": value for key, value in (own | {"distill.prefixes": prefixes}).items()}
