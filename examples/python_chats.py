"""Writes conversations about Python's standard library, whose answers are its real docstrings.

    python examples/python_chats.py 64 --short > chats.jsonl

With `--short`, each has one question and an answer of one line. Without it, they have up to four
rounds with whole docstrings, and so are as uneven in length as real chat data.
"""

import argparse
import importlib
import inspect
import json
import random

MODULES = (
    "argparse ast asyncio base64 calendar collections contextlib dataclasses decimal difflib email "
    "functools heapq inspect ipaddress itertools json logging math os pathlib random re shutil "
    "socket statistics subprocess tempfile textwrap threading time typing"
)
OPENING = "The Python docs say:"


def docstrings():
    for module in map(importlib.import_module, MODULES.split()):
        for name, member in inspect.getmembers(module, callable):
            text = "" if name.startswith("_") else inspect.getdoc(member) or ""
            if 40 < len(text) < 2000 and text.partition("\n")[0].endswith("."):
                yield f"{module.__name__}.{name}", text


def one_round(name, text, is_short, draw):
    question, summary = f"What is {name}?", text.partition("\n")[0]
    if not is_short and draw.random() < 0.3:
        question, text = f"Put this into one sentence.\n\n{text}", summary
    answer = f"{OPENING} {summary if is_short else text}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def conversations(count, is_short=False):
    draw, known = random.Random(0), list(docstrings())
    for _ in range(count):
        chosen = draw.sample(known, 1 if is_short else draw.choice((1, 1, 1, 2, 2, 3, 4)))
        yield {"messages": [m for each in chosen for m in one_round(*each, is_short, draw)]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--short", action="store_true")
    given = parser.parse_args()
    for row in conversations(given.count, given.short):
        print(json.dumps(row))
