"""Bytes held on each rank, counted over the live tensors of real processes."""

import gc
import weakref

import pytest
import torch
from support.compare import adamw
from support.zoo import tiny_config, token_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import meshwright as mw


class Meter(TorchDispatchMode):
    """Follows every storage that an operation makes, until it is freed."""

    def __init__(self):
        super().__init__()
        mw.init_mesh()  # joining the job maps shared memory, of a fixed size
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    self.live.add(id(storage))
                    self.now += storage.nbytes()
                    self.peak = max(self.peak, self.now)
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def _free(self, key, size):
        self.live.discard(key)
        self.now -= size


def meta_llama(**changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config("llama", **changes))


def begin(sizes, model, batch, **options):
    strategy = mw.Strategy(compile=False, **options)
    return mw.distribute(model, adamw(model), batch, mw.init_mesh(**sizes), strategy=strategy)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        *(({"dp": 4}, {"sharding_stage": stage}) for stage in range(4)),
        ({"dp": 4}, {"sharding_stage": 3, "sharding_degree": 2}),
        ({"dp": 2, "tp": 2}, {"sharding_stage": 2, "precision": "bf16"}),
        ({"pp": 2, "dp": 2}, {"sharding_stage": 1}),
    ],
)
def test_weights_gradients_and_optimizer_state_are_the_ideal_share(workers, sizes, options):
    def script():
        model, batch = meta_llama(), token_batch()
        count = sum(parameter.numel() for parameter in model.parameters())
        with Meter() as meter:
            run = begin(sizes, model, batch, **options)
            run(batch), run(batch)
        gc.collect()
        return meter.now / count

    stage, sharers = options["sharding_stage"], options.get("sharding_degree", sizes["dp"])
    low = "precision" in options
    weights = (2 if low else 4) / (sharers if stage == 3 else 1) + (4 / sharers if low else 0)
    ideal = weights + 4 / (sharers if stage >= 2 else 1) + 8 / (sharers if stage else 1)
    assert workers(4).run(script) == pytest.approx([ideal * sizes["dp"] / 4] * 4, rel=0.1)


def peak_activations(sizes, rows, **options):
    batch = token_batch(rows, 64)
    run = begin(sizes, meta_llama(num_hidden_layers=4), batch, **options)
    run(batch)
    with Meter() as meter:
        # What the step writes to, such as the weights, is not new memory.
        kept = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
        meter.live.update(id(tensor.untyped_storage()) for tensor in kept)
        run(batch)
    return meter.peak


def test_live_activations_grow_with_micro_batches_under_gpipe_and_not_under_1f1b(workers):
    def growth(schedule):
        few, many = (
            peak_activations({"pp": 2}, 2 * n, micro_batches=n, schedule=schedule) for n in (4, 12)
        )
        return many / few

    assert max(workers(2).run(growth, "1f1b")) < 1.02
    assert min(workers(2).run(growth, "gpipe")) > 2


def test_recomputation_saves_memory(workers):
    def peaks():
        kinds = ("none", "selective", "full")
        return [peak_activations({"tp": 2}, 8, recompute=kind) for kind in kinds]

    for none, selective, full in workers(2).run(peaks):
        assert full < 0.6 * none and full < selective < 0.85 * none


@pytest.mark.parametrize(("sizes", "stage"), [({"tp": 4}, 0), ({"dp": 4}, 3)])
def test_materialising_takes_little_more_than_the_ranks_share(workers, sizes, stage):
    def script():
        model = meta_llama(hidden_size=512, vocab_size=50_000, num_key_value_heads=4)
        share = sum(parameter.numel() for parameter in model.parameters())  # 4 bytes on 4 ranks
        with Meter() as meter:
            begin(sizes, model, token_batch(), sharding_stage=stage)
        return meter.peak / share

    assert max(workers(4).run(script)) < 1.3
