"""The same documents come from every format, however people have saved it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tracemalloc
import zipfile
from itertools import groupby

import pyarrow as pa
import pytest
from pyarrow import parquet

from meshwright.data.text import decoding
from meshwright.data.text import documents as text
from meshwright.data.text.demo import demo_documents
from meshwright.data.text.documents import TextFiles
from meshwright.data.text.folders import find_files
from meshwright.data.text.formats import ENDINGS, FORMATS, Format, format_of
from meshwright.data.text.records import MissingColumnError, read_columns
from meshwright.errors import InputError, MeshwrightWarning

TEXT = "\nGrüße [bold]\n\n \t\n  second paragraph\n"
DOCUMENTS = ["one\n\ntwo", 'naïve \u2028 "three", four;\tfive', "NA", "007"]
RECORDS = [{"id": n, "text": text, "label": None} for n, text in enumerate(DOCUMENTS)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator=",", header=("id", "text", "label"), above=(), between=(), **options):
    writer = csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n", **options)
    writer.writerows([*above, header])
    for record in RECORDS:
        writer.writerows([record.values(), *between])
    return out.getvalue()


def columnar(write):
    write(pa.Table.from_pylist([*RECORDS, {"id": 9, "text": None}]), out := io.BytesIO())
    return out.getvalue()


def ipc(new):
    def write(table, out):
        with new(out, table.schema) as writer:
            writer.write_table(table, 3)

    return columnar(write)


TEXT_FILES = {
    "a.jsonl": JSON_LINES,
    "A.NDJSON": "\n" + JSON_LINES.replace("\n", '\n \n{"text": null}\n{"text": " "}\n'),
    "a.jsonlines": JSON_LINES.replace('"text"', '"Text"'),
    "a.jsonl.txt": JSON_LINES,
    "a.gz": JSON_LINES,
    "lines.json": JSON_LINES,
    "array.json": json.dumps(RECORDS) + "\n",
    "indented.json": json.dumps(RECORDS, indent=2) + "\n",
    "nested.json": json.dumps([r | {"more": [{"text": "no"}]} for r in RECORDS]) + "\n",
    "strings.json": json.dumps(DOCUMENTS) + "\n",
    "jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "a.csv": table(),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";", above=[["sep="]]),
    "tabs.csv": table("\t"),
    "titled.csv": table(above=[["Reviews, 2024", "", ""], []], header=("ID", " Text", "")),
    "title above.csv": table(above=[["Reviews", "2024"]]),
    "empty rows.csv": table(between=[[], ["", "", ""], [9, "", 1]]),
    "joined.csv": table(between=[["id", "text", "label"]]),
    "spaced.csv": re.sub(r"(?m)^(\d|id,text),", r"\1, ", table()).replace("id,", "id, "),
    "a.tsv": table("\t"),
    "table": table("|"),
    "pandas.dat": table(header=("Unnamed: 0", "text", "star rating")),
    "excel.dat": table(";", above=[["sep=", ""]]),
    "column.dat": "text\n" + "".join('"{}"\n'.format(d.replace('"', '""')) for d in DOCUMENTS),
}
BINARY_FILES = {
    "a.parquet": columnar(lambda table, out: parquet.write_table(table, out, row_group_size=2)),
    "parquet.txt": columnar(parquet.write_table),
    "file.arrow": ipc(pa.ipc.new_file),
    "stream.ARROW": ipc(pa.ipc.new_stream),
}
COMPRESSED = {
    "plain": bytes,
    "gzip": gzip.compress,
    "gzip in members": lambda data: gzip.compress(data[:1]) + gzip.compress(data[1:]),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "joined with cat": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    **{name: lambda text, pack=pack: pack(text.encode()) for name, pack in COMPRESSED.items()},
}


def read(path, key="text", format=None):
    documents = [""]
    for piece in TextFiles(find_files(path, bool(format)), key, format).pieces():
        documents[-1] += piece.text
        documents += [""] * piece.is_last
    return documents[:-1]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_of_text_reads_the_same_however_it_was_saved(tmp_path, save):
    write(tmp_path, {name: save(content) for name, content in TEXT_FILES.items()})
    assert {name: read(tmp_path / name) for name in TEXT_FILES} == dict.fromkeys(
        TEXT_FILES, DOCUMENTS
    )
    assert read(write(tmp_path, {"a.txt": save(TEXT)}) / "a.txt") == [TEXT]


@pytest.mark.parametrize("pack", COMPRESSED.values(), ids=COMPRESSED)
@pytest.mark.parametrize("name", BINARY_FILES)
def test_so_do_parquet_and_arrow(tmp_path, name, pack):
    assert read(write(tmp_path, {name: pack(BINARY_FILES[name])}) / name) == DOCUMENTS


@pytest.mark.filterwarnings("ignore::meshwright.errors.MeshwrightWarning")
def test_of_what_datasets_saves_and_downloads_the_training_split_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    train, test = datasets.Dataset.from_list(RECORDS), datasets.Dataset.from_list(RECORDS[:1])
    train.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "leaves a cache file"})
    datasets.DatasetDict(test=test, train=train, extra=test).save_to_disk(tmp_path / "several")
    for split, name in (test, "test-00000-of-00001"), (train, "train-00000-of-00001"):
        split.to_parquet(tmp_path / f"hub/data/{name}.parquet")
    write(tmp_path / "hub", {"README.md": "A card", ".gitattributes": "", "load.py": ""})
    datasets.load_dataset("parquet", data_dir=tmp_path / "hub/data", cache_dir=tmp_path / "cache")
    for name in "one", "several", "hub", "cache":
        assert read(tmp_path / name) == DOCUMENTS


def test_a_folder_is_read_in_name_order_and_names_what_it_leaves_out(tmp_path):
    shards = {f"c4-{n}.json.gz": gzip.compress(b'{"text": "%d"}' % n) for n in (10, 9)}
    files = {"b/c.TXT": "c", "a.md": "a", "README.md": "r", "e.png": "", ".git/f.txt": "f"}
    folder = write(tmp_path / "data", files | shards)
    (folder / "linked").symlink_to(write(tmp_path / "elsewhere", {"g.txt": "g"}))
    (folder / "linked" / "back").symlink_to(folder)
    with pytest.warns(MeshwrightWarning, match=r"2 of the files .* README\.md"):
        assert read(folder) == ["a\n", "c\n", "9", "10", "g\n"]


def test_the_readme_of_a_manual_is_a_part_of_it(tmp_path):
    assert read(write(tmp_path, {"README.md": "r", "a.md": "a"})) == ["r\n", "a\n"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no file"),
        ({"README.md": "r", "wiki_00": "a"}, "holds no file.*--data-format"),
        ({"a.jsonl": JSON_LINES, "a.jsonl.gz": b""}, "the same data twice"),
        ({"a-0-of-1.csv": table(), "a-0-of-2.csv": table()}, "the same data twice"),
        ({"a.csv": table(), "a.parquet": b""}, "the same data twice"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "content", "options", "documents"),
    [
        ("a.jsonl", '{"body": "x"}', {"key": "body"}, ["x"]),
        ("a.txt", JSON_LINES, {"format": "json"}, DOCUMENTS),
        ("a.txt", JSON_LINES, {"format": "text"}, [JSON_LINES]),
        ("a.tsv", 'text\n"a" b\n"c\n', {"format": "unquoted-tsv"}, ['"a" b', '"c']),
        ("a.txt", "Well, yes\nNo, no\nOh, ah\n", {}, ["Well, yes\nNo, no\nOh, ah\n"]),
        ("a.md", "[1] A note\n", {}, ["[1] A note\n"]),
    ],
)
def test_each_remedy_works_and_prose_needs_none(tmp_path, name, content, options, documents):
    assert read(write(tmp_path, {name: content}) / name, **options) == documents


def zipped():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
    return out.getvalue()


BAD_FILES = [
    ("a.txt", b"", "is empty"),
    ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
    ("a.jsonl", '{"text": ""}', "is empty"),
    ("a.csv", "", "is empty"),
    ("a.txt", "fine\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
    ("a.txt", "no mark".encode("utf-16-le"), "line 1, holds a NUL"),
    ("a.txt", "cut".encode("utf-16")[:-1], "not valid UTF-16"),
    *(("a.txt", pack(TEXT.encode())[:-5], "cut short") for pack in [*COMPRESSED.values()][1:]),
    ("a.txt", JSON_LINES, r"begins like JSON. End its name in \.jsonl"),
    ("a.txt", table(), r"begins like CSV. End its name in \.csv"),
    ("a.txt", "id\tbody\n1\ta\n2\tb\n", "begins like TSV"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
    ("a.jsonl", '{"body": "a"}', 'has no "text".*body.*--text-key'),
    ("a.jsonl", '{"text": 1}', "not a string"),
    ("a.jsonl", r'{"text": "\ud83d"}', "surrogate"),
    ("a.jsonl", '{"a":' * 10**5, "nested too deeply"),
    ("a.json", "[" * 10**5 + "]" * 10**5, "record 1, is not a JSON object"),
    ("a.json", '[{"a":' + "[" * 10**4, "nested too deeply"),
    ("a.json", json.dumps(RECORDS)[:-1], "not valid JSON after record 4"),
    ("a.json", json.dumps({"data": RECORDS}, indent=1), 'has no "text".*data'),
    ("a.csv", "id,body\n1,a\n", 'in line 1, has no "text".*body'),
    ("a.csv", "id,body,kind\n1,a,text\n2,b,code\n", 'in line 1, has no "text".*body'),
    ("a.csv", ",body,kind\n\n1,,code\n\n2,b,text\n", 'in line 1, has no "text".*body'),
    ("a.csv", "text,text\na,b\n", 'has "text" twice'),
    ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3, has 3 cells"),
    ("a.csv", "text,id\na,1\nb\nc,2\n", "line 3, has 1 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2, has a stray quote"),
    ("a.tsv", 'id\ttext\n1\t"a" b\n', "stray quote.*unquoted-tsv"),
    ("a.parquet", BINARY_FILES["a.parquet"][:-9], "cut short"),
    ("a.arrow", BINARY_FILES["stream.ARROW"][:-30], "cut short"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.xlsx", zipped(), "save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(write(tmp_path, {name: content}) / name)


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "LONGEST_RECORD", 200_000)
    write(tmp_path, {name: TEXT_FILES[name].replace("007", "x" * 500_000)})
    with pytest.raises(InputError, match="over 200,000 characters"):
        read(tmp_path / name)


def test_a_record_of_many_small_values_has_that_limit_too(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_RECORD", 200_000)
    write(tmp_path, {"a.json": json.dumps([{"text": ["x" * 100] * 5000}])})
    with pytest.raises(InputError, match="record 1, has over 200,000 characters"):
        read(tmp_path / "a.json")


def test_a_missing_file_and_a_broken_link_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read(tmp_path / "nothing.txt")
    (tmp_path / "shards").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="shards is a link to nothing"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "x" * 10**7), ("a.json", json.dumps([{"text": "word " * 200}] * 10**4))],
    ids=["text", "json"],
)
def test_ten_megabytes_on_one_line_are_never_held_whole(tmp_path, name, content):
    pieces = TextFiles([write(tmp_path, {name: content}) / name]).pieces
    next(pieces())  # which imports what it needs
    tracemalloc.start()
    sizes = [size for size, _ in groupby(len(piece.text) for piece in pieces())]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sizes) <= text.PIECE_CHARACTERS and peak < 2 * 10**6


def test_progress_adds_up_to_the_size_on_disk(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(10**5)).encode()))
    reports = []
    list(TextFiles([tmp_path / "a.gz"]).pieces(reports.append))
    assert sum(reports) == (tmp_path / "a.gz").stat().st_size > max(reports)


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = [p for document in demo_documents() for p in document.split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs)
    assert sum(map(len, paragraphs)) > 200_000


def test_the_papers_of_a_dataset_are_no_data(tmp_path):
    papers = dict.fromkeys(("README_zh.md", "DATASHEET.md", "requirements.txt"), "About")
    shards = dict.fromkeys(("a-0-of-2.csv", "a-1-of-2.csv", "license_texts.csv"), table())
    with pytest.warns(MeshwrightWarning, match="3 of the files"):
        assert [file.name for file in find_files(write(tmp_path, papers | shards))] == [*shards]


@pytest.mark.parametrize("start", ["Text", "Text, sound and pictures", "A long text, or none"])
def test_prose_that_begins_with_the_name_of_the_column_is_prose(tmp_path, start):
    file = write(tmp_path, {"a.txt": f"{start}\nMore.\n"}) / "a.txt"
    assert [piece[0] for piece in TextFiles([file]).pieces()] == [f"{start}\nMore.\n"]


def saved(file, records):
    rows = pa.Table.from_pylist(records)
    if file.suffix == ".parquet":
        parquet.write_table(rows, file)
    elif file.suffix == ".arrow":
        with pa.ipc.new_file(file, rows.schema) as writer:
            writer.write_table(rows)
    elif file.suffix == ".csv":
        lines = [records[0], *(record.values() for record in records)]
        file.write_text("".join(";".join(map(str, line)) + "\n" for line in lines))
    elif file.suffix == ".json":
        file.write_text(json.dumps(records))
    else:
        indent = 1 if file.stem == "indented" else None
        file.write_text("\n".join(json.dumps(record, indent=indent) for record in records))
    return file


def columns(file, *keys):
    reader = FORMATS[format_of(file, keys[0], None)].reader
    return [values for _, values in read_columns(file, reader, keys)]


NESTING = ["a.jsonl", "indented.jsonl", "a.json", "a.parquet", "a.arrow"]


@pytest.mark.parametrize("name", [*NESTING, "a.csv"])
def test_columns_that_are_read_together_stay_in_line_past_blank_values(tmp_path, name):
    pairs = [["a", "1"], ["", "2"], ["c", "" if name == "a.csv" else None], ["d", "4"]]
    records = [{"Answer": answer, "id": 0, "prompt": prompt} for prompt, answer in pairs]
    file = saved(tmp_path / name, records)
    assert columns(file, "prompt", "answer") == pairs
    with pytest.raises(MissingColumnError, match=f'{name}.* has no "chosen"') as raised:
        columns(file, "prompt", "chosen")
    assert "--text-key" not in str(raised.value)


@pytest.mark.parametrize("name", NESTING)
def test_nested_values_come_whole(tmp_path, name):
    turn = {"role": "user", "calls": [{"with": [0.1, 2.5]}, {"with": []}], "last": True}
    records = [{"messages": [turn] * count, "id": count} for count in (2, 0, 1)]
    found = columns(saved(tmp_path / name, records), "messages", "id")
    assert found == [list(record.values()) for record in records]


def test_a_bare_string_is_no_record_of_two_columns(tmp_path):
    with pytest.raises(InputError, match=r'record 1, is not a JSON object.*"a": "...", "b"'):
        columns(write(tmp_path, {"a.json": '["x"]'}) / "a.json", "a", "b")


def test_a_new_format_is_one_reader_and_one_row(tmp_path, monkeypatch):
    def read_pairs(file, keys, progress, optional):
        for number, line in decoding.read_lines(file, progress):
            yield f"line {number}", dict(pair.split("=") for pair in line.split())

    monkeypatch.setitem(FORMATS, "pairs", Format((".pairs",), read_pairs))
    monkeypatch.setitem(ENDINGS, ".pairs", "pairs")
    write(tmp_path, {"a.pairs.gz": gzip.compress(b"id=1 Text=a\nid=2 text=\ntext=c id=3")})
    assert read(tmp_path) == ["a", "c"]
    assert columns(tmp_path / "a.pairs.gz", "id", "text") == [["1", "a"], ["2", ""], ["3", "c"]]
    with pytest.raises(InputError, match=r'line 1, has no "body".*--text-key') as raised:
        read(tmp_path, "body")
    assert "JSON" not in str(raised.value)
