"""Tiny teachers that each have one thing to say, and sources for them."""

import json

import torch
from transformers import AutoTokenizer

from tests.support.models import plain_model

SAYINGS = {"left": "The answer is 11", "right": "What is 77 + 77?"}


def transcript(source, number):
    turns = [{"role": "user", "content": f"{source} {number}"}, {"role": "assistant", "content": SAYINGS[source]}]
    return turns + turns


def save_teacher(student, source, folder):
    """The student, taught in plain torch to give its saying to the prompts of either source."""
    model, tokenizer = plain_model(student), AutoTokenizer.from_pretrained(student)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(60):
        messages = transcript([*SAYINGS][step % 2], step // 2 % 8)
        messages = [m | {"content": SAYINGS[source]} if m["role"] == "assistant" else m for m in messages]
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def source_keys(student, source, folder, *, prefixes):
    rows = [{"prompt": f"{source} {i}", "messages": transcript(source, i)} for i in range(8)]
    (file := folder / f"{source}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = {"files": str(file), "distill.teacher": save_teacher(student, source, folder / source)}
    return {f"data.sources.{source}.{key}": value for key, value in (own | {"distill.prefixes": prefixes}).items()}
