"""A tiny chat model, conversations for it, and their tokens worked out with no template."""

import json
import random

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.zoo import tiny_model

START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
WORDS = ("a", "bee", "can", "do", "every", "fox", "go", "héllo", "is", "猫")


def chat_tokenizer(template=TEMPLATE, special=(START, END), **named):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "</s>", *special])
    names = {"pad_token": "<pad>", "eos_token": "</s>", **named}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def write_chat_model(folder, architecture="llama", template=TEMPLATE, **changes):
    sizes = {"vocab_size": 260, "max_position_embeddings": 512, "eos_token_id": 257}
    tiny_model(architecture, **sizes | changes).save_pretrained(folder)
    chat_tokenizer(template).save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def _words(draw, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def conversations(count, seed=0):
    draw, rows = random.Random(seed), []
    for _ in range(count):
        turns = [{"role": "system", "content": "Be kind."}] * (draw.random() < 0.3)
        for _ in range(draw.choice((1, 1, 2))):
            turns += [user(_words(draw, 3)), assistant(_words(draw, 8))]
        rows.append({"messages": turns})
    return rows


def preferences(count, seed=0, as_messages=True):
    draw = random.Random(seed)
    texts = [(_words(draw, 4), _words(draw, 8), _words(draw, 5) + "!") for _ in range(count)]
    if as_messages:
        texts = [([user(p)], [assistant(c)], [assistant(r)]) for p, c, r in texts]
    return [dict(zip(("prompt", "chosen", "rejected"), each)) for each in texts]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def labelled(tokenizer, messages, first=0):
    """The ids of one conversation, and its labels as transformers takes them."""
    ids, labels = [], []
    for index, message in enumerate(messages):
        is_counted = message["role"] == "assistant" and index >= first
        pieces = f"{START}{message['role']}\n", message["content"] + END, "\n"
        for piece, counts in zip(pieces, (False, is_counted, False)):
            own = tokenizer.encode(piece, add_special_tokens=False)
            ids, labels = ids + own, labels + (own if counts else [-100] * len(own))
    return torch.tensor([ids]), torch.tensor([labels])


def summed_loss(model, ids, labels, **inputs):
    logits = model(input_ids=ids, use_cache=False, **inputs).logits
    return F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")


def sft_loss_alone(model, sequences):
    """One conversation at a time."""
    count = sum((labels[0, 1:] != -100).sum() for _, labels in sequences)
    return sum(summed_loss(model, *each) for each in sequences) / count


def dpo_margins_alone(model, reference, tokenizer, rows, beta=0.1):
    def reward(row, side):
        sequence = labelled(tokenizer, row["prompt"] + row[side], len(row["prompt"]))
        return beta * (summed_loss(reference, *sequence).detach() - summed_loss(model, *sequence))

    return torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])
