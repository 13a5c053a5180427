import gc
import sys

import cloudpickle
import pytest
import torch
from hypothesis import settings
from support import shared_captures
from support.workers import Workers

pytest.register_assert_rewrite("cli.harness", "support.compare")

torch.set_num_threads(1)  # tests run side by side, on tiny tensors
gc.set_threshold(20_000)  # a capture makes objects by the million, and few of them are cycles
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or each full collection walks all of torch and transformers
    for item in items:
        # Workers cannot import a test module, so its functions travel by value.
        if item.module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(item.module)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or the emulated device"))
        if item.get_closest_marker("triton") and config.option.markexpr != "triton":
            item.add_marker(pytest.mark.skip(reason="`make test-triton` runs it"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around the fixtures too, since those of a module run simulations."""
    if any(map(item.get_closest_marker, ("own_captures", "slow", "sweep"))):
        return (yield)
    with shared_captures.between_simulated_ranks():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_plan_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small Llama with weights and a tokenizer."""
    from models.folders import write_tokenizer, write_weights  # it loads transformers

    folder = tmp_path_factory.mktemp("tiny")
    write_weights(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def workers():
    """`workers(4).run(fn, *args)` runs `fn` on 4 real processes, which the file's tests share.

    They end with the file, since each process group that they have made polls while it is idle.
    """
    pools = {}
    yield lambda size: pools.setdefault(size, Workers(size))
    for pool in pools.values():
        pool.close()
