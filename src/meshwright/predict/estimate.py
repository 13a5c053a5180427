"""Estimates a layout's step time and memory by formulas, from the costs of the model's blocks.

It only decides which of thousands of layouts are worth a Program of their own.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from meshwright.backends.registry import backend_of
from meshwright.predict import durations
from meshwright.predict.block_costs import BlockCosts
from meshwright.predict.candidates import Candidate
from meshwright.program import schedules


class Estimate(NamedTuple):
    seconds: float
    memory: float


def estimate(layout: Candidate, blocks: BlockCosts, degree: int | None) -> Estimate:
    """`degree` is the size of ZeRO's groups, where that is not all of `dp`."""
    estimator = _Estimator(layout, blocks, degree)
    return Estimate(estimator.seconds(), estimator.memory())


class _Estimator:
    """Its arrays have an entry for each pipeline rank."""

    def __init__(self, layout: Candidate, blocks: BlockCosts, degree: int | None) -> None:
        self.layout, self.blocks, self.hardware = layout, blocks, blocks.hardware
        share = math.ceil(blocks.rows / layout.dp / layout.ep)
        self.rows = share if blocks.couples_rows else math.ceil(share / layout.micro_batches)
        self.count = math.ceil(share / self.rows)
        self.virtual = layout.virtual_stages if layout.pp > 1 else 1
        self.splits = layout.pp > 1 and layout.schedule in schedules.SPLITTING
        self.costs = costs = blocks.costs(layout.tp, layout.recompute, self.rows / layout.cp)
        owners = schedules.owners(layout.schedule, self.virtual, layout.pp)
        self.owner = np.array(owners)[blocks.stages(len(owners))]
        self.parts = max(len(self.owner) / layout.pp, 1)
        self.of_runs = costs.weights - costs.of_experts * (1 - 1 / layout.ep)
        self.weights = self.on_ranks(self.of_runs)
        self.trained = self.weights * blocks.trained_share
        self.master, self.compute = (dtype.itemsize for dtype in blocks.widths)
        self.of_experts = self.on_ranks(costs.of_experts) / layout.ep
        self.dp_sharers = degree or layout.dp
        self.zero = layout.sharding_stage if self.dp_sharers * layout.ep * layout.cp > 1 else 0
        # An expert's weights lie on one rank of `ep`, so fewer ranks share them.
        self.sharers = self.dp_sharers * layout.ep * layout.cp if self.zero else 1
        self.shard = (self.weights + bool(self.zero) * (layout.ep - 1) * self.of_experts) / (
            self.sharers
        )

    def on_ranks(self, column: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner, column, self.layout.pp)

    def exchange(self, kind: str, size: Any, ranks: int, span: int) -> Any:
        """Seconds to exchange `size` bytes, block by block, among `ranks` of `span` neighbours."""
        hosts = min(math.ceil(span / self.hardware.devices_per_host), ranks)
        sent = size / self.parts * (ranks - 1) / ranks * (1 + (kind == "all_reduce"))
        return self.parts * durations.exchange_seconds(self.hardware, kind, sent, ranks, hosts)

    def beside(self, work: Any, traffic: Any) -> Any:
        """The seconds of `traffic` that `work` does not hide. One bucket's is never hidden."""
        if self.hardware.device == "cpu":
            return traffic
        return np.maximum(traffic - work, traffic / self.parts)

    def passes(self) -> tuple[np.ndarray, np.ndarray]:
        """One micro-batch's forward and backward, with the traffic of `cp` and `ep`."""
        (_, _, ep, cp, tp), blocks = self.layout.sizes, self.blocks
        keys, routed = (
            self.on_ranks(column) * self.rows for column in (blocks.keys, blocks.routed)
        )
        gather = self.exchange("all_gather", keys / tp, cp, cp * tp)
        send = self.exchange("all_to_all", routed / cp, ep, ep * cp * tp)
        forward, backward = self.on_ranks(self.costs.forward), self.on_ranks(self.costs.backward)
        if blocks.offloads:
            copy = durations.offload_seconds(self.hardware, self.on_ranks(self.costs.saved))
            forward, backward = (work + self.beside(work, copy) for work in (forward, backward))
        experts = self.on_ranks(blocks.expert_seconds) * self.rows / (cp * tp)
        there_and_back = self.dispatching(2 * send, experts)
        again = there_and_back * (self.layout.recompute == "full")
        backward = backward + again + self.dispatching(2 * send, 2 * experts)
        # `costs` has the passes over the weights of all experts, and over their gradients.
        elsewhere = self.of_experts * (ep - 1) / self.hardware.bandwidth
        forward -= elsewhere * self.compute
        backward -= elsewhere * (self.compute + self.master * blocks.trained_share)
        return forward + gather + there_and_back, backward + 2 * gather

    def dispatching(self, traffic: Any, work: Any) -> Any:
        """The seconds of the all-to-alls that the experts' `work` on other rows does not hide.

        Of the first part's way there and the last one's way back, other work hides about half.
        """
        parts = backend_of(self.hardware.device).dispatch_parts
        return traffic - np.minimum(traffic, work) * (parts > 1) * (1 - 1 / (2 * parts))

    def sharing(self, kind: str, width: float) -> Any:
        """ZeRO's exchange of `width` bytes for each weight.

        The ranks that share an expert lie `ep` apart, so each host gives them fewer network cards.
        """
        _, _, ep, cp, tp = self.layout.sizes
        span, of_experts = self.dp_sharers * ep * cp * tp, self.of_experts * (ep > 1)
        dense = self.exchange(kind, (self.weights - of_experts) * width, self.sharers, span)
        apart = self.exchange(kind, of_experts * width, max(self.sharers // ep, 1), span)
        return dense + (of_experts > 0) * apart

    def times(self) -> tuple[np.ndarray, np.ndarray]:
        """The seconds that each micro-batch takes, and those that are spent once in a step."""
        (_, dp, ep, cp, tp), zero = self.layout.sizes, self.zero
        inner, setting, sums = ep * cp * tp, self.blocks.setting, self.trained * self.master
        shard = self.shard * self.blocks.trained_share * self.master
        gather = self.sharing("all_gather", self.compute)
        scatter = self.sharing("reduce_scatter", self.blocks.trained_share * self.master)
        if zero:
            reduce = self.exchange("all_reduce", shard, dp // self.dp_sharers, dp * inner)
        else:
            of_experts = self.of_experts * self.blocks.trained_share * self.master
            reduce = self.exchange("all_reduce", sums - of_experts, dp * cp * ep, dp * inner)
            reduce = reduce + (of_experts > 0) * self.exchange(
                "all_reduce", of_experts, dp * cp, dp * inner
            )

        forward, backward = self.passes()
        each = forward + backward + (self.count > 1 and zero < 2) * sums / self.hardware.bandwidth
        once = shard * setting.update_passes / self.hardware.bandwidth
        once = durations.with_offloaded_state(self.hardware, once, shard * setting.offloaded)
        if zero == 3 and self.splits:
            each += self.beside(forward, gather) + self.beside(backward / 2, gather)
            each += self.beside(backward / 2, scatter)
        elif zero == 3:
            each += self.beside(forward, gather) + self.beside(backward, gather + scatter)
        elif zero == 2:
            each += self.beside(backward / (1 + self.splits), scatter)
        else:
            once += self.beside(backward, scatter if zero else reduce)
        once += (zero in (1, 2)) * self.beside(forward, gather)
        return each, once + bool(zero) * self.beside(backward, reduce)

    def seconds(self) -> float:
        (each, once), pp, virtual, hop = self.times(), self.layout.pp, self.virtual, 0.0
        if pp > 1:
            hosts = 1 + (math.prod(self.layout.sizes) > self.hardware.devices_per_host)
            sent = self.costs.passed_on.max()
            hop = durations.exchange_seconds(self.hardware, "transfer", sent, 2, hosts)
        slowest, others = each.max() + hop * virtual, each.sum() - each.max()
        filling = others / virtual + 2 * (pp - 1) * hop
        alone = each.sum() + 2 * (pp * virtual - 1) * hop + (self.count - 1) * slowest / virtual
        if self.splits:  # a third of the work can be put off
            filling, alone = filling / 3, alone - others / 3
        return float(max(self.count * slowest + filling, alone) + once.max())

    def memory(self) -> float:
        master, compute, zero = self.master, self.compute, self.zero
        two_blocks, sums = 2 * self.of_runs.max(), self.trained * master
        shard = self.shard * self.blocks.trained_share * master
        kept = shard * self.blocks.setting.states_on_device
        kept += (two_blocks if zero == 3 else self.weights) * compute
        doubled = self.blocks.doubled_share
        kept += self.shard * (doubled * master + (zero == 3) * (1 - doubled) * compute)
        gradients = shard + two_blocks * master if zero > 1 else sums
        saved = self.activations()
        if self.blocks.offloads and self.hardware.device != "cpu":
            saved = np.minimum(saved, 2 * self.costs.saved.max())
        both = saved + gradients if self.count > 1 else np.maximum(saved, gradients)
        scratch = np.zeros(self.layout.pp)
        np.maximum.at(scratch, self.owner, self.costs.scratch)
        return float((kept + both + scratch).max())

    def activations(self) -> Any:
        """The most bytes of activations that each rank holds at once under its schedule."""
        layout, count, virtual = self.layout, self.count, self.virtual
        saved, put_off = self.on_ranks(self.costs.saved), self.on_ranks(self.costs.put_off)
        pp, ranks = layout.pp, np.arange(layout.pp)
        if layout.schedule == "gpipe" or pp == 1:
            return saved * (count if layout.schedule == "gpipe" else 1)
        # In stages' worth: those that await the backward pass, and those that await only its rest.
        counts: dict[str, tuple[Any, Any]] = {
            "1f1b": (virtual * (pp * (virtual + 1) / 2 - ranks), 0),
            "interleaved": ((virtual + 1) * pp - 2 * ranks - 1, 0),
            "zero_bubble": (virtual * pp - ranks - 1, ranks + 1),
            "zbv": (2 * (pp - ranks) - 1, 2 * ranks + 1),
        }
        waiting, deferred = counts[layout.schedule]
        most, deferred = count * virtual, np.minimum(deferred, count * virtual)
        late = np.minimum(waiting, most - deferred) * saved + deferred * put_off
        early = np.minimum(waiting + (deferred if layout.schedule == "zbv" else deferred > 0), most)
        return np.maximum(late, early * saved) / virtual
