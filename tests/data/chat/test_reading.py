"""Each layout of columns, in each format of file, gives the same examples."""

import csv
import gzip
import json
import math

import numpy as np
import pyarrow
import pytest
from pyarrow import feather, parquet
from support.chats import assistant, user, write_rows

from meshwright.data.chat.layouts import PREFERENCES, SUPERVISED, Completion
from meshwright.data.chat.reading import has_columns, read_examples
from meshwright.errors import InputError

SYSTEM = {"role": "system", "content": "Be kind."}
TURNS = [user('Hi,\n"you"'), assistant("Héllo")]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def read(file, layouts=SUPERVISED, as_turns=False):
    return [example for _, example in read_examples([file], None, layouts, as_turns)]


def one(tmp_path, row, layouts=SUPERVISED, as_turns=False):
    return read(write_rows(tmp_path / "data.jsonl", [row]), layouts, as_turns)[0]


def shared_gpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, *TURNS]},
        {"Messages ": TURNS, "system": "Be kind.", "id": 3},
        {"messages": [SYSTEM, user([{"type": "text", "text": 'Hi,\n"you"'}]), TURNS[1]]},
        {
            "conversations": shared_gpt(
                ("system", "Be kind."), ("Human", 'Hi,\n"you"'), ("gpt", "Héllo")
            )
        },
        {"prompt": [SYSTEM, TURNS[0]], "completion": "Héllo"},
        {"instruction": 'Hi,\n"you"', "input": "", "output": "Héllo", "system": "Be kind."},
    ],
)
def test_each_layout_gives_the_same_conversation(tmp_path, row):
    (found,) = one(tmp_path, row)
    assert found.messages == [SYSTEM, *TURNS]
    assert list(map(found.counts, range(3))) == [False, False, True]


def test_alpaca_joins_its_input_and_keeps_its_history(tmp_path):
    (found,) = one(
        tmp_path, {"instruction": "Add", "input": "1 2", "output": 3, "history": [["a", "b"]]}
    )
    assert found.messages == [user("a"), assistant("b"), user("Add\n\n1 2"), assistant("3")]


def test_text_stays_text_unless_a_template_is_asked_for(tmp_path):
    row = {"prompt": "List: ", "completion": '[{"role": 1}]'}
    assert one(tmp_path, row) == (Completion(*row.values()),)
    assert one(tmp_path, row, as_turns=True)[0].messages == [
        user("List: "),
        assistant(row["completion"]),
    ]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [CALL]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"name": "f", "arguments": '{"x": 1}'}],
        },
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
def test_each_form_of_a_tool_call(tmp_path, turn):
    (found,) = one(tmp_path, {"messages": [TURNS[0], turn], "tools": '[{"name": "f"}]'})
    assert found.messages[1] == assistant("", tool_calls=[CALL])
    assert found.options == {"tools": [{"name": "f"}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": "Q", "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": [user("Q")], "chosen": "A", "rejected": "B"},
        {
            "prompt": "Q",
            "chosen": [user("Q"), assistant("A")],
            "rejected": [user("Q"), assistant("B")],
        },
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {
            "conversations": shared_gpt(("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_each_form_of_a_preference(tmp_path, row):
    chosen, rejected = one(tmp_path, row, PREFERENCES)
    assert (chosen.messages, chosen.first) == ([user("Q"), assistant("A")], 1)
    assert (rejected.messages, rejected.first) == ([user("Q"), assistant("B")], 1)


def test_the_prompt_of_two_texts_is_what_they_share(tmp_path):
    found = one(tmp_path, {"chosen": "Q: sky? A: blue", "rejected": "Q: sky? A: red"}, PREFERENCES)
    assert found == (Completion("Q: sky? A:", " blue"), Completion("Q: sky? A:", " red"))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("<image>See"), TURNS[1]], "image": "a.png"},
        {"messages": [user("See"), TURNS[1]], "images": ["a.png"]},
        {
            "messages": [user([{"type": "image"}, {"type": "text", "text": "See"}]), TURNS[1]],
            "images": ["a.png"],
        },
        {
            "messages": [
                user(
                    [
                        {"type": "image_url", "image_url": {"url": "a.png"}},
                        {"type": "text", "text": "See"},
                    ]
                ),
                TURNS[1],
            ]
        },
    ],
)
def test_each_form_of_an_image(tmp_path, row):
    (found,) = one(tmp_path, row)
    assert [part["type"] for part in found.messages[0]["content"]] == ["image", "text"]
    assert found.images == ["a.png"]


def write_table(file, rows, show, **options):
    with file.open("w", newline="", encoding="utf-8-sig") as text:
        writer = csv.writer(text, **options)
        writer.writerows([["id", *rows[0]], *([1, *map(show, row.values())] for row in rows)])


WRITERS = {
    "a.json": lambda file, rows: file.write_text(json.dumps(rows, indent=2), "utf-16"),
    "a.jsonl.gz": lambda file, rows: file.write_bytes(
        gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode())
    ),
    "a.csv": lambda file, rows: write_table(file, rows, json.dumps, delimiter=";"),
    "a.tsv": lambda file, rows: write_table(file, rows, repr, delimiter="\t"),
    "a.parquet": lambda file, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), file),
    "a.arrow": lambda file, rows: feather.write_feather(pyarrow.Table.from_pylist(rows), file),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_reads_like_json_lines(tmp_path, name):
    other = {"type": "function", "function": {"name": "g", "arguments": {"y": "z"}}}
    calls = [assistant("", tool_calls=[call]) for call in (CALL, other)]
    rows = [{"messages": [*TURNS, user("x"), call], "tools": [{"name": "f"}]} for call in calls]
    WRITERS[name](file := tmp_path / name, rows)
    assert has_columns(file, None, ["prompt"], ["messages"]) and not has_columns(
        file, None, ["text"]
    )
    assert read(file) == read(write_rows(tmp_path / "plain.jsonl", rows))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"message": TURNS}, 'has no "messages".*Give every row "messages"'),
        ({"messages": None}, "has no list of messages"),
        ({"messages": []}, "has no list of messages"),
        ({"messages": ["Hi"]}, "message 1 .* not an object"),
        ({"messages": TURNS[:1]}, "has no answer of the assistant"),
        ({"messages": [TURNS[0], {"role": "asistant", "content": ""}]}, 'message 2 .*"asistant"'),
        ({"messages": [TURNS[0], assistant(None)]}, 'it has no "content"'),
        ({"messages": [TURNS[0], assistant(4)]}, "neither a string nor a list"),
        ({"messages": [user([{"type": "audio"}]), TURNS[1]]}, 'part of type "audio"'),
        ({"messages": [TURNS[0], assistant("", weight=0.5)]}, "its weight is 0.5"),
        ({"messages": [TURNS[0], assistant("", tool_calls=[{}])]}, "has no name"),
        ({"messages": [user([{"type": "image"}]), TURNS[1]]}, "places for 1 images"),
        ({"messages": TURNS, "tools": "a hammer"}, "not a list of JSON schemas"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, row, cause):
    file = write_rows(tmp_path / "data.jsonl", [{"messages": TURNS}, row])
    with pytest.raises(InputError, match=f"data.jsonl, line 2, .*{cause}"):
        read(file)


def test_a_file_of_another_layout_is_told_which_are_read(tmp_path):
    with pytest.raises(InputError, match=r'keys are \["q"\].*"prompt" with "completion"'):
        one(tmp_path, {"q": "a"})


def test_a_header_with_no_rows_is_called_that(tmp_path):
    (file := tmp_path / "a.csv").write_text("instruction,output\n")
    with pytest.raises(InputError, match="has no rows"):
        read(file)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (
            {"instruction": "Say", "input": "Q", "history": [["a", "b"]]},
            [user("a"), assistant("b"), user("Say\n\nQ")],
        ),
        ({"system": "", "question": "Q"}, [user("Q")]),
        ({"messages": [user("Q"), assistant("A")]}, [user("Q")]),
        ({"prompt": [SYSTEM, user("Q")], "shared": [user("Q")]}, [SYSTEM, user("Q")]),
        ({"prompt": [SYSTEM], "shared": [user("Q")]}, [SYSTEM, user("Q")]),
        ({"prompt": [user("Q")], "shared": [SYSTEM, user("Q")]}, [SYSTEM, user("Q")]),
    ],
)
def test_the_prompt_of_a_pair_loses_and_repeats_nothing(tmp_path, row, prompt):
    answers = {"chosen": "A", "rejected": "B"}
    if "shared" in row:
        answers = {side: [*row["shared"], assistant(text)] for side, text in answers.items()}
    chosen, rejected = one(tmp_path, row | answers, PREFERENCES)
    assert (chosen.messages, rejected.messages) == (
        [*prompt, assistant("A")],
        [*prompt, assistant("B")],
    )


def test_plain_text_is_not_mixed_with_conversations(tmp_path):
    row = {"prompt": "Q", "completion": '{"role": "assistant", "content": "x"}'}
    file = write_rows(tmp_path / "data.jsonl", [row, row | {"system": ""}])
    with pytest.raises(InputError, match=r"line 2, .*not alike.*--chat-template default"):
        read(file)
    assert [each.messages for (each,) in read(file, as_turns=True)] == [
        [user("Q"), assistant(row["completion"])]
    ] * 2


def test_an_empty_cell_of_pandas_is_null(tmp_path):
    row = {"instruction": "I", "input": math.nan, "system": math.nan, "output": "O"}
    assert one(tmp_path, row)[0].messages == [user("I"), assistant("O")]
    with pytest.raises(InputError, match='no text in "output"'):
        one(tmp_path, row | {"output": math.nan})


def test_a_list_may_be_as_numpy_prints_it(tmp_path):
    turns = [user("a} {'b\n"), assistant('"c"} {')]
    write_table(file := tmp_path / "a.csv", [{"messages": turns}], lambda x: str(np.array(x)))
    assert read(file)[0][0].messages == turns
