import os
import threading
from pathlib import Path

import numpy as np
import pytest
from data.tokens import reference_order
from data.tokens.reference_order import random_documents, write_pair
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.data import corpus
from meshwright.data.prefetch import read_ahead
from meshwright.data.tokens import blends
from meshwright.data.tokens.files import TokenFile, open_token_file
from meshwright.data.tokens.sample_order import TokenSamples, split_ranges
from meshwright.data.tokens.sources import find_sources
from meshwright.data.tokens.writer import write_token_file
from meshwright.errors import InputError

FIXTURE = Path(__file__).parents[2] / "fixtures/tokens-v1"


def read(path, vocabulary=256, **changes):
    options = {"seq_len": 8, "batch_size": 4, "steps": 30, "seed": 42, "shares": (90, 10, 0)}
    request = corpus.CorpusSpec(**{"held_out": {}, **options, **changes})
    return corpus.from_token_files(find_sources(Path(path)), vocabulary, request)


def trained_on(found, steps=30):
    return [row for step in range(1, steps + 1) for row in found.batch(step).tolist()]


def test_what_is_written_has_the_bytes_of_the_format(tmp_path):
    write_token_file(tmp_path / "a", [([5, 6, 2], True), ([7, 2], True)], 32000)
    write_pair(tmp_path / "b", [[5, 6, 2], [7, 2]])
    for ending, size in (".idx", 82), (".bin", 10):
        written = (tmp_path / f"a{ending}").read_bytes()
        assert (len(written), written) == (size, (tmp_path / f"b{ending}").read_bytes())
        assert written == FIXTURE.with_suffix(ending).read_bytes()
    assert open_token_file(FIXTURE).tokens.tolist() == [5, 6, 2, 7, 2]


def test_a_large_vocabulary_takes_four_bytes(tmp_path):
    totals = write_token_file(tmp_path / "a", [([151_935], False), ([1, 2], True)], 151_936)
    file = open_token_file(tmp_path / "a")
    assert (totals, file.tokens.dtype, file.starts.tolist()) == ((1, 3), np.int32, [0, 3])
    assert file.tokens.tolist() == [151_935, 1, 2]


def test_a_write_that_fails_leaves_nothing_and_none_replaces_a_pair(tmp_path):
    def broken():
        yield [1], True
        raise InputError("line 2")

    with pytest.raises(InputError, match="line 2"):
        write_token_file(tmp_path / "a", broken(), 10)
    assert not list(tmp_path.iterdir())
    write_pair(tmp_path / "a", [[1]])
    with pytest.raises(InputError, match="exists already"):
        write_token_file(tmp_path / "a", [([2], True)], 10)


@pytest.mark.parametrize(
    ("count", "sizes"), [(1000, [949, 50, 1]), (100, [95, 5, 0]), (10, [10, 0, 0])]
)
def test_the_split_rounds_as_upstream_does(count, sizes):
    assert list(map(len, split_ranges(count, (949, 50, 1)))) == sizes


@settings(max_examples=60)
@given(st.integers(0, 99), st.integers(1, 12), st.integers(2, 50), st.integers(1, 90))
def test_the_order_is_upstreams_over_any_number_of_epochs(seed, count, length, wanted):
    documents = [*random_documents(seed, count), np.array([1])]
    starts = np.cumsum([0, 3, *map(len, documents)])
    file = TokenFile(Path("f"), np.concatenate([[9, 9, 9], *documents]), starts)
    found = TokenSamples(file, range(1, count + 2), length, 256, wanted, seed)
    assert found[:].tolist() == reference_order.samples(documents, length, wanted, seed)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 1, 2, 3, 7, 0.3, 0.7, 1e-3]), min_size=2, max_size=6))
def test_a_blend_picks_as_the_sequential_rule_does(weights):
    weights = [weight / sum(weights) for weight in weights]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blends, "_STRETCH", 16)
        patch.setattr(blends, "_CELLS", 64)
        blend, expected = blends.Blend(weights, weights, 1500), reference_order.picks(weights, 1500)
        assert blend.pick(1400) == expected[1400]  # as on a resume
        assert list(map(blend.pick, range(1500))) == expected


def test_a_prefix_a_folder_a_blend_and_the_older_pair(tmp_path):
    a, b = random_documents(0), random_documents(1)
    write_pair(tmp_path / "a", a)
    np.save(tmp_path / "b_ids.npy", np.concatenate(b).astype(np.int32))
    np.savez(tmp_path / "b_idx.npz", lens=np.array(list(map(len, b)), np.int32))
    (tmp_path / "notes.idx.txt").touch()

    alone = reference_order.samples(a[:90], 8, 120, 42)[:120]
    for name in "a", "a.bin", "a.idx":
        assert trained_on(read(tmp_path / name)) == alone
    assert trained_on(read(tmp_path / "b")) == reference_order.samples(b[:90], 8, 120, 42)[:120]
    for path, weights in (tmp_path, (1, 1)), (f"7 {tmp_path}/a 3 {tmp_path}/b", (7, 3)):
        found = read(path, held_out={corpus.VALIDATION: 5}, evaluations=3)
        assert trained_on(found) == reference_order.blend([a[:90], b[:90]], weights, 8, 120, 42)
        expected = reference_order.blend([a[90:], b[90:]], weights, 8, 15, 42)[:5]
        assert found.held_out[corpus.VALIDATION][:].tolist() == expected


def test_a_whole_part_is_read_once_in_the_order_of_its_files(tmp_path):
    write_pair(tmp_path / "a", [np.arange(20)])
    write_pair(tmp_path / "b", [np.arange(100, 109)])
    rows = read(tmp_path, steps=0, shares=(0, 1, 0), held_out={1: 0}).held_out[1]
    assert (len(rows), rows[1:3][:, 0].tolist(), rows[:][0].tolist()) == (3, [8, 100], [*range(9)])


def test_the_checksum_follows_the_tokens_and_not_their_type_or_name(tmp_path):
    documents = random_documents(0)
    write_pair(tmp_path / "a", documents)
    write_pair(tmp_path / "b", documents, "<i4", 4)
    os.rename(tmp_path / "b.idx", tmp_path / "b.IDX")
    with (tmp_path / "b.IDX").open("ab") as file:
        file.write(bytes(100))  # as in a multimodal file
    documents[50] = documents[50][::-1]
    write_pair(tmp_path / "c", documents)
    a, b, c = (read(tmp_path / name).checksum for name in "abc")
    assert a == b != c


def patched(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("a.bin", 100), r"a\.bin is cut short.* 100 bytes"),
        (lambda: os.truncate("a.bin", 10**5), r"a\.bin is of another index"),
        (lambda: os.truncate("a.idx", 500), r"a\.idx is cut short"),
        (lambda: os.truncate("a.idx", 0), r"a\.idx is cut short"),
        (lambda: os.remove("a.bin"), r"a\.idx lacks its a\.bin"),
        (lambda: os.remove("a.idx"), r"a\.bin lacks its a\.idx"),
        (lambda: patched("a.idx", 0, b"TNTIDX\0\0"), "lazy"),
        (lambda: patched("a.idx", 9, b"\2"), "version 2"),
        (lambda: patched("a.idx", 17, b"\7"), "type code 7"),
        (lambda: patched("a.idx", 17, b"\4"), "offsets contradict"),
        (lambda: patched("a.bin", 20, b"\0\1"), "token id 256, at position 10.*vocabulary of 256"),
    ],
)
def test_a_damaged_pair_is_named(tmp_path, monkeypatch, damage, message):
    monkeypatch.chdir(tmp_path)
    write_pair("a", random_documents(0))
    damage()
    with pytest.raises(InputError, match=message):
        read("a")


@pytest.mark.parametrize(
    ("ids", "message"),
    [(np.arange(4), "has 4 tokens"), (np.array([{}] * 5), "damaged"), (np.ones(5), "float64")],
)
def test_a_damaged_older_pair_is_named(tmp_path, ids, message):
    np.save(tmp_path / "a_ids.npy", ids)
    np.savez(tmp_path / "a_idx.npz", lens=np.array([5]))
    with pytest.raises(InputError, match=rf"a_ids\.npy.*{message}"):
        read(tmp_path / "a")


@pytest.mark.parametrize("blend", ["0.7 a 0.3", "0.7 a b c", "0 a 1 b", "1 missing"])
def test_a_bad_blend_is_refused(blend):
    with pytest.raises(InputError, match=r"cannot read the blend|no missing\.bin"):
        read(blend)


def test_reading_runs_ahead_by_a_few_steps_and_hands_over_a_failure_in_its_turn():
    third, seen = threading.Event(), []

    def fetch(step):
        seen.append(step)
        if step == 3:
            third.set()
        return 1 / (5 - step)

    batches = read_ahead(fetch, range(1, 9))
    assert next(batches) == 1 / 4
    assert third.wait(30) and seen == [1, 2, 3]
    assert [type(batch) for batch in batches] == [float, float, float, ZeroDivisionError]
