"""Faults that other libraries have had, planted in ours or in a user's marks.

Each takes pytest's `monkeypatch`, and gives the arguments of `verify` and what must be found.
"""

import dataclasses
from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.batch import Part
from meshwright.ir.kernels import KERNELS
from meshwright.job import simulator
from meshwright.layout.placement import extent
from meshwright.runtime import buckets
from meshwright.runtime.executor import Executor
from meshwright.runtime.optimizer import Updater
from meshwright.runtime.storage import Storage
from meshwright.runtime.store import Store

FAULTS = {}


class Found(NamedTuple):
    step: int
    kind: str
    tensor: str
    ranks: tuple
    pattern: str = ""


def fault(function):
    FAULTS[function.__name__] = function
    return function


def wrap(monkeypatch, owner, name):
    """The decorated function replaces a method, and gets the true one first."""
    true = getattr(owner, name)
    return lambda new: monkeypatch.setattr(owner, name, lambda *a, **k: new(true, *a, **k))


def run(mesh, make_model=tiny_model, batches=None, mode="static", loss_fn=None, **strategy):
    batches = batches or [token_batch(4, 12, seed) for seed in range(2)]
    return {"mesh": mesh, "make_model": make_model, "batches": batches, "mode": mode} | {
        "loss_fn": loss_fn,
        "strategy": strategy,
    }


def exchange(monkeypatch, module, phase, change):
    """`change(own terms, true wait)` gives the results of that module's all-reduces."""

    @wrap(monkeypatch, Executor, "_start")
    def _(true, self, instruction, tensors):
        wait, kind = true(self, instruction, tensors), instruction.collective.kind
        if (kind, instruction.phase) == (
            "all_reduce",
            phase,
        ) and instruction.origin.module.startswith(module):
            return lambda: change(tensors, wait())
        return wait


@fault
def a_missing_all_reduce(monkeypatch):
    module = "model.layers.1.self_attn.o_proj"
    exchange(monkeypatch, module, "forward", lambda terms, sums: terms)
    pattern = "sum over tp is the reference, so an all-reduce is missing"
    return run({"tp": 2}, sequence_parallel=False), Found(1, "output", module, (0, 1), pattern)


@fault
def a_doubled_all_reduce(monkeypatch):
    module = "model.layers.0.mlp.down_proj"
    exchange(monkeypatch, module, "forward", lambda terms, sums: [2 * s for s in sums])
    pattern = "twice the reference, and tp is 2"
    return run({"tp": 2}, sequence_parallel=False), Found(1, "output", module, (0, 1), pattern)


@fault
def a_missing_all_reduce_in_the_backward_pass(monkeypatch):
    exchange(monkeypatch, "model.layers.1.mlp", "backward", lambda terms, sums: terms)
    name = "model.layers.1.post_attention_layernorm.weight"
    return run({"tp": 2}, sequence_parallel=False), Found(1, "gradient", name, (0, 1), "is missing")


def summing(monkeypatch, name, change):
    """`change(own term, sum)` gives what becomes of one parameter's gradient."""

    @wrap(monkeypatch, Storage, "reduce")
    def _(true, self):
        if name not in self.bucket.members:
            return true(self)
        term = self.owned(self.gradients(), name).clone()
        true(self)
        self.owned(self.gradients(), name).copy_(change(term, self.owned(self.gradients(), name)))


@fault
def gradients_summed_where_they_were_averaged_already(monkeypatch):
    summing(monkeypatch, name := "model.layers.0.mlp.up_proj.weight", lambda term, total: 3 * total)
    pattern = "three times the reference, and dp is 3"
    return run({"dp": 3}, mode="dynamic"), Found(1, "gradient", name, (0, 1, 2), pattern)


@fault
def a_norm_weight_that_is_not_synchronised(monkeypatch):
    summing(monkeypatch, name := "model.layers.1.input_layernorm.weight", lambda term, total: term)
    found = Found(1, "gradient", name, (0, 1), "sum over tp is the reference")
    return run({"tp": 2}, sequence_parallel=True), found


def tied():
    return tiny_model(tie_word_embeddings=True)


@fault
def a_tied_gradient_that_is_not_summed_between_stages(monkeypatch):
    summing(monkeypatch, name := "model.embed_tokens.weight", lambda term, total: term)
    return run({"pp": 2}, tied), Found(1, "gradient", name, (0, 1), "sum over pp is the reference")


@fault
def a_stale_tied_copy(monkeypatch):
    name = "model.embed_tokens.weight"

    @wrap(monkeypatch, Updater, "update")
    def _(true, self):
        before = self.store.share(name).clone()
        true(self)
        if self.store.transport.rank == 1:
            self.store.share(name).copy_(before)

    return run({"pp": 2}, tied), Found(1, "weight", name, (1,), "stale")


@fault
def weights_that_are_not_gathered_after_an_update(monkeypatch):
    @wrap(monkeypatch, Store, "refresh")
    def _(true, self, names):
        self.refreshes = getattr(self, "refreshes", 0) + 1
        true(self, [name for name in names if self.refreshes < 3 or "layers.1." not in name])

    name = "model.layers.1.self_attn.q_proj.weight"
    return run({"dp": 2}, sharding_stage=1), Found(2, "copy in use", name, None, "stale")


@fault
def clipping_per_stage(monkeypatch):
    @wrap(monkeypatch, simulator._SimulatedTransport, "start")
    def _(true, self, collective, tensors, dtype, **options):
        if dtype == torch.float64:
            return lambda: list(tensors)
        return true(self, collective, tensors, dtype, **options)

    found = Found(1, "gradient norm", "", (0, 1), "each has the norm of a part")
    return run({"pp": 2}, clip_grad_norm=0.1, micro_batches=2), found


@fault
def a_replicated_gradient_counted_on_every_rank(monkeypatch):
    @wrap(monkeypatch, buckets, "make_bucket")
    def _(true, *arguments):
        return dataclasses.replace(true(*arguments), counts=True)

    return run({"tp": 2}, clip_grad_norm=0.1), Found(1, "gradient norm", "", (0, 1))


@fault
def a_micro_batch_that_overwrites_the_one_before(monkeypatch):
    name = "model.layers.0.self_attn.v_proj.weight"

    @wrap(monkeypatch, Storage, "accumulate")
    def _(true, self, own, term):
        self._written.discard(name)
        true(self, own, term)

    return run({"pp": 2}, micro_batches=2), Found(1, "gradient", name, (0,))


@fault
def every_rank_reads_the_first_rows(monkeypatch):
    @wrap(monkeypatch, Part, "in_layout")
    def _(true, self, layout, transport):
        if self.shape == (4, 12):
            self = Part.of(self.local[:2].repeat(2, 1))
        return true(self, layout, transport)

    return run({"dp": 2}), Found(1, "output", "model.embed_tokens", (0, 1))


@fault
def a_shard_that_loses_its_moments(monkeypatch):
    name = "lm_head.weight"

    @wrap(monkeypatch, Updater, "update")
    def _(true, self):
        with self.on_shares():
            if self.store.transport.rank == 1:
                self.optimizer.state.pop(self.handles[name], None)
        true(self)

    return run({"tp": 2}), Found(2, "weight", name, (1,))


@fault
def one_dropout_mask_on_all_shards(monkeypatch):
    true = KERNELS["mw.uniform"]
    monkeypatch.setitem(
        KERNELS, "mw.uniform", lambda key, *terms: true(key, *(t - t.min() for t in terms))
    )

    def gpt2():
        return tiny_model("gpt2", resid_pdrop=0.2)

    module = "transformer.h.0.attn.resid_dropout"
    found = Found(1, "output", module, (0, 1), "dp is 2: the shards share one random mask")
    return run({"dp": 2}, gpt2, mode="dynamic"), found


@fault
def a_fused_qkv_loaded_straight_through(monkeypatch):
    name = "transformer.h.1.attn.c_attn.weight"

    @wrap(monkeypatch, Store, "fill_from_whole")
    def _(true, self, own, share, whole):
        if own != name:
            return true(self, own, share, whole)
        plan, rank = self.plans[name], self.transport.rank
        assert extent(plan.stored.region(plan.shape, rank)) == (64, 96)
        share.copy_(whole.chunk(2, 1)[rank])

    found = Found(0, "starting weight", name, (0, 1), "another order along dimension 1")
    return run({"tp": 2}, lambda: tiny_model("gpt2")), found


class Attention(nn.Module):
    """It takes its shard of the fused weight for a third each of queries, keys and values."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48, bias=False)
        self.qkv.weight = mw.shard_tensor(self.qkv.weight, mw.get_mesh(), [mw.Shard(0)])

    def forward(self, x):
        def heads(fused):
            q, k, v = (t.unflatten(2, (-1, 4)).transpose(1, 2) for t in fused.chunk(3, 2))
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

        by_heads = [[mw.Shard(2)]]
        return mw.local_map(heads, by_heads, by_heads, mw.get_mesh(), True)(self.qkv(x))


def squares(output, batch):
    return output.square().mean()


@fault
def a_fused_qkv_cut_straight_through(monkeypatch):
    def model():
        parts = {"first": nn.Linear(16, 16), "attention": Attention(), "last": nn.Linear(16, 4)}
        return nn.Sequential(OrderedDict(parts))

    batches = [(torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0)),)]
    arguments = run({"tp": 2}, model, batches, loss_fn=squares)
    return arguments, Found(1, "output", "attention", (0, 1))


@fault
def a_mean_of_means(monkeypatch):
    def rows_share(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) * len(labels) / 4

    def loss(output, batch):
        by_rows = [mw.Shard(0)]
        mean = mw.local_map(rows_share, [[mw.Partial()]], [by_rows] * 2, mw.get_mesh(), True)
        return mean(output.logits, batch["labels"])

    batch = token_batch(4, 16)
    for row, counted in enumerate((1, 3, 9, 15)):
        batch["labels"][row, counted:] = -100
    return run({"dp": 2}, batches=[batch], loss_fn=loss), Found(1, "loss", "", (0, 1))
