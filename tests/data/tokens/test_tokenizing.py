"""Text is tokenized in pieces and kept on disk, and gives the tokens of whole documents."""

import zlib

import numpy as np
import pytest
from models.folders import write_tokenizer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from meshwright.data.text import documents
from meshwright.data.text.demo import demo_documents
from meshwright.data.tokens import stream as token_stream
from meshwright.data.tokens import writer
from meshwright.data.tokens.files import open_token_file
from meshwright.data.tokens.stream import TokenStream, write_stream
from meshwright.data.tokens.tokenizing import encode_pieces
from meshwright.errors import InputError
from meshwright.models.tokenizer import PretrainedTokenizer

DOCUMENTS = list(demo_documents())[:12]


def like_llama_2(folder):
    """It puts a space before every text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<end>"], show_progress=False)
    tokenizer.train_from_iterator(DOCUMENTS, trainer)
    return tokenizer


@pytest.mark.parametrize("make", [write_tokenizer, like_llama_2])
def test_the_cuts_change_no_token(make, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 1000)
    whole = PreTrainedTokenizerFast(tokenizer_object=make(tmp_path), eos_token="<end>")
    pieces = [piece for document in DOCUMENTS for piece in documents.in_pieces([document])]
    assert len(pieces) > 3 * len(DOCUMENTS)
    found = [i for ids, _ in encode_pieces(pieces, PretrainedTokenizer(whole)) for i in ids]
    assert found == [i for ids in whole(DOCUMENTS).input_ids for i in (*ids, whole.eos_token_id)]


def test_the_cuts_do_not_depend_on_how_a_file_is_read(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 100)
    document = DOCUMENTS[0] + "字" * 333
    assert list(documents.in_pieces(document.splitlines(True))) == list(
        documents.in_pieces([document])
    )


def test_a_long_document_becomes_several_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SEQUENCE_TOKENS", 3)
    pieces = [([1, 2], False), ([3, 4], False), ([5], True), ([6], True)]
    assert writer.write_token_file(tmp_path / "a", pieces, 7) == (2, 6)
    assert open_token_file(tmp_path / "a").starts.tolist() == [0, 4, 5, 6]
    assert np.frombuffer((tmp_path / "a.idx").read_bytes()[-24:], "<i8").tolist() == [0, 2, 3]


@pytest.fixture
def ids(tmp_path, monkeypatch):
    monkeypatch.setattr(token_stream, "_BLOCK", 10)
    ids = np.random.default_rng(0).integers(60_000, size=2005)
    write_stream(tmp_path, (part.tolist() for part in np.array_split(ids, 7)), 60_000)
    return ids


def test_a_stream_gives_any_part_and_the_checksum_of_any_beginning(ids, tmp_path):
    stream = TokenStream(tmp_path)
    assert (len(stream), stream.largest) == (2005, ids.max())
    for count in 0, 7, 10, 2000, 2005:
        assert stream.checksum(count) == zlib.crc32(ids[:count].astype("<i4").tobytes())
        assert stream[count // 2 : count].tolist() == ids[count // 2 : count].tolist()


def test_a_damaged_block_is_never_trained_on_and_ends_the_entry(ids, tmp_path):
    with (tmp_path / "tokens.bin").open("r+b") as file:
        file.seek(2 * 15)
        file.write(b"\xff\xff")
    stream = TokenStream(tmp_path)  # which looks at every fourth block
    with pytest.raises(InputError, match=r"damaged\. Run the command again"):
        stream[8:12]
    with pytest.raises(FileNotFoundError):
        TokenStream(tmp_path)
