"""Prepared data on disk: built once, and never out of date."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.tokens.reference_order import random_documents, samples, write_pair
from models.folders import write_config, write_tokenizer
from train.in_process import configured

from meshwright import source_digest
from meshwright.data import cache
from meshwright.data.tokens.files import open_token_file
from meshwright.data.tokens.sample_order import TokenSamples
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.train.tasks import pretraining
from meshwright.train.tasks.registry import open_task


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


def counted(builds, arrays=None):
    def build():
        builds.append(1)
        return arrays or [np.arange(100), np.empty(0, np.int32)]

    return build


def test_of_ranks_that_start_together_one_builds_and_all_map():
    builds, together = [], threading.Barrier(4)

    def slowly():
        time.sleep(0.2)
        return counted(builds)()

    def rank(_):
        together.wait()
        return cache.cached("test", 1, slowly)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(rank, range(4)))
    assert len(builds) == 1
    for numbers, empty in found:
        assert numbers.tolist() == list(range(100)) and not len(empty)
        assert isinstance(numbers.base, np.memmap)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\1"),
        lambda file: os.truncate(file, 20),
        lambda file: file.unlink(),
    ],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    builds = []
    cache.cached("test", 1, counted(builds))
    damage(next(folder.glob("*/0.npy")))
    for _ in range(2):
        assert cache.cached("test", 1, counted(builds))[0].tolist() == list(range(100))
    assert len(builds) == 2


@pytest.mark.parametrize("module", ["data/cache.py", "train/tasks/chat.py", "models/tokenizer.py"])
def test_an_entry_is_built_again_after_a_change_to_any_module(tmp_path, monkeypatch, module):
    (file := tmp_path / "package" / module).parent.mkdir(parents=True)
    monkeypatch.setattr(source_digest, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(cache, "source_digest", source_digest.source_digest.__wrapped__)
    builds = []
    for code in "old", "old", "new":
        file.write_text(code)
        cache.cached("test", 1, counted(builds))
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder):
    folder.parent.write_text("a file is in the way")
    with pytest.warns(MeshwrightWarning, match="MESHWRIGHT_CACHE"):
        assert cache.cached("test", 1, counted([]))[0].tolist() == list(range(100))


@pytest.mark.parametrize("read_whole", [0, 1 << 20])
def test_a_file_that_changes_but_keeps_its_size_and_time_is_noticed(
    tmp_path, monkeypatch, read_whole
):
    monkeypatch.setattr(cache, "_READ_WHOLE_BYTES", read_whole)
    file = tmp_path / "text"
    for content in b"ab", b"ba":
        time.sleep(0.02)  # a tick of the file system's clock
        file.write_bytes(content)
        os.utime(file, (1, 1))
        (found,) = cache.cached("test", (), lambda: [np.fromfile(file, np.uint8)], [file])
        assert found.tobytes() == content


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    (file := tmp_path / "text").write_text("a")
    with pytest.raises(InputError, match="changed while it was read"):
        cache.cached("test", (), lambda: [np.array([file.write_text("b")])], [file])


def test_a_listing_is_kept_until_the_folder_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_COARSEST_CLOCK_SECONDS", 0)
    builds = []
    (tmp_path / "images").mkdir()
    for _ in range(2):
        cache.cached_listing([tmp_path / "images"], "test", counted(builds))
    time.sleep(0.02)
    (tmp_path / "images" / "new").touch()
    cache.cached_listing([tmp_path / "images"], "test", counted(builds))
    assert len(builds) == 2


def test_each_order_of_a_token_file_has_an_entry_of_its_own(tmp_path, folder):
    asked = [
        (0, 8, 50, 0),
        (0, 8, 50, 1),
        (0, 9, 50, 0),
        (0, 8, 300, 0),
        (0, 8, 470, 0),
        (1, 8, 50, 0),
    ]
    for data, length, wanted, seed in asked * 2:
        write_pair(tmp_path / "tokens", documents := random_documents(data))
        file = open_token_file(tmp_path / "tokens")
        found = TokenSamples(file, range(len(file)), length, 256, wanted, seed)[:wanted]
        assert (
            found.tolist() == np.array(samples(documents, length, wanted, seed))[:wanted].tolist()
        )
    assert len(list(folder.glob("order-*/"))) == len(asked)


def test_text_is_tokenized_again_only_for_another_text_key_or_tokenizer(tmp_path, monkeypatch):
    write_config(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    (data := tmp_path / "text.jsonl").write_text('{"text": "one two", "other": "three"}\n' * 40)
    calls, write = [], pretraining.write_stream
    monkeypatch.setattr(
        pretraining, "write_stream", lambda *given: calls.append(1) or write(*given)
    )

    def first_batch(**keys):
        config = configured(model=str(tmp_path / "model"), data=data, **keys)
        return str(open_task(config).read_data().batch(1)["input_ids"].tolist())

    kinds = {}, {"text_key": "other"}, {"tokenizer": "bytes"}
    found = [first_batch(**keys) for keys in kinds * 2]
    assert found[:3] == found[3:] and len(set(found)) == len(calls) == 3
    file = tmp_path / "model" / "tokenizer_config.json"
    file.write_text(file.read_text().replace('"<end>"', '"<pad>"'))
    assert first_batch() != found[0]
