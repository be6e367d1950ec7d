import json
import re


def rejected(work):
    return sorted(json.loads(work.text("decision.json"))["rejected"]) == ["E3", "E5"]


def total(work):
    return float(re.findall(r"Total:\W*(\d+(?:\.\d+)?)", work.reply)[-1]) == 202
