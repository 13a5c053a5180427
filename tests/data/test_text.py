import gzip
import json

import pytest

from meshwright.data.demo import demo_documents
from meshwright.data.text import find_files, read_pieces
from meshwright.errors import InputError, MeshwrightWarning

TEXT = "Grüße [bold]\n  second line\n"
RECORDS = ["one\n\ntwo", "naïve \u2028 three"]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in RECORDS)

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "joined with cat": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


def read_documents(path, key="text"):
    return [piece.text for piece in read_pieces(find_files(path), key)]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.txt", TEXT, [TEXT]),
        ("a.jsonl", JSON_LINES, RECORDS),
        ("A.JSONL.GZ", JSON_LINES, RECORDS),
    ],
    ids=["text", "json lines", "upper case"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save, name, content, documents):
    (tmp_path / name).write_bytes(save(content))
    assert list(read_documents(tmp_path / name)) == documents


def test_a_folder_is_read_in_name_order_and_names_what_it_leaves_out(tmp_path):
    files = {
        "b/c.TXT": "c",
        "a.md": "a",
        "d.jsonl": '{"text": "d"}',
        "e.png": "",
        ".git/f.txt": "f",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    with pytest.warns(MeshwrightWarning, match=r"1 of the files .* e\.png"):
        assert list(read_documents(tmp_path)) == ["a\n", "c\n", "d"]


def test_the_text_may_be_under_another_key(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "x"}')
    assert list(read_documents(tmp_path / "a.jsonl", "body")) == ["x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.txt", "fine\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1, holds a NUL"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:-5], "cut short"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', 'has no "text".*body.*text_key'),
        ("a.jsonl", b'{"text": null}', "not a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "surrogate"),
        ("a.json", b'[{"text": "a"}]', "not a JSON object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_documents(tmp_path / name))


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        list(read_documents(tmp_path / "nothing.txt"))
    with pytest.raises(InputError, match="holds no file"):
        list(read_documents(tmp_path))


def test_progress_adds_up_to_the_size_on_disk(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(10**5)).encode()))
    reports = []
    list(read_pieces([tmp_path / "a.gz"], progress=reports.append))
    assert sum(reports) == (tmp_path / "a.gz").stat().st_size > max(reports)


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = [p for document in demo_documents() for p in document.split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs)
    assert sum(map(len, paragraphs)) > 200_000
