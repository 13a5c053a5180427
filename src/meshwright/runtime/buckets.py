"""How a rank's parameters are packed into flat buffers for ZeRO. Nothing is allocated here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Collective
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending, Shape, Split
from meshwright.planner.axis import CONTEXT_AXIS, EXPERT_AXIS
from meshwright.planner.decisions import ParameterPlan
from meshwright.runtime.exact_sums import ROW
from meshwright.strategy import Strategy

ALIGNMENT = 16
"""Each parameter starts at a multiple of this many elements, as compiled kernels assume."""
_SMALL = 1 << 20


class ParameterTypes(NamedTuple):
    master: torch.dtype
    compute: torch.dtype
    trained: bool


@dataclass(frozen=True)
class Sharding:
    """ZeRO. It shards over `degree` ranks of the data axis `axis`, and all of `ep` and `cp`.

    If it is `exact`, gradients are summed in fixed point.
    """

    stage: int = 0
    degree: int | None = None
    axis: str = "dp"
    exact: bool = False

    @classmethod
    def of(cls, strategy: Strategy, axis: str = "dp") -> "Sharding":
        return cls(strategy.sharding_stage, strategy.sharding_degree, axis, strategy.bitwise)


class Member(NamedTuple):
    """A parameter's local shape, and where it starts in the bucket."""

    shape: Shape
    offset: int

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Parameters that are gathered and reduced together, as one rank sees them.

    Attributes:
        label: The block, or the first module, that they belong to.
        gradient: The layout of the first one's gradient. All have the same kinds of placement.
        shard_size: The elements that this rank owns. Without ZeRO, that is all.
        sharers: The ranks that own the shards, in order.
        copies: The ranks whose sums of this rank's shard are still to be added up.
        replicas: The ranks that each compute this same shard of the gradients for themselves.
        counts: Whether this rank's shard counts towards the gradient norm.
    """

    label: str
    rank: int
    members: Mapping[str, Member]
    types: ParameterTypes
    gradient: Layout
    stage: int
    shard_size: int
    sharers: tuple[int, ...]
    copies: tuple[int, ...]
    replicas: tuple[int, ...]
    counts: bool
    exact: bool = False

    @property
    def sum_type(self) -> torch.dtype:
        return torch.int64 if self.exact else self.types.master

    @property
    def mesh(self) -> Mesh:
        return self.gradient.mesh

    @property
    def size(self) -> int:
        return self.shard_size * len(self.sharers)

    @cached_property
    def owned(self) -> slice:
        start = self.sharers.index(self.rank) * self.shard_size
        return slice(start, start + self.shard_size)

    @cached_property
    def gaps(self) -> list[slice]:
        """The padding after each member."""
        members = list(self.members.values())
        ends = [*(member.offset for member in members[1:]), self.size]
        return [slice(member.stop, end) for member, end in zip(members, ends) if member.stop < end]

    def owned_range(self, name: str, shard: int | None = None) -> tuple[int, int]:
        """Which of a parameter's local elements, counted flat, are in a shard: by default, ours."""
        member = self.members[name]
        size = self.shard_size
        owned = self.owned if shard is None else slice(shard * size, (shard + 1) * size)
        start, stop = (
            min(max(edge, member.offset), member.stop) for edge in (owned.start, owned.stop)
        )
        return start - member.offset, stop - member.offset

    def has_own_master(self, device: str) -> bool:
        """Whether the master weights have memory of their own, or are a view of those in use.

        A gather that goes on between steps writes all the weights in use, and would undo an edit.
        Frozen weights are not gathered in each step, so a gather of theirs is awaited at once.
        """
        is_updated = self.stage > 0 and self.types.trained
        is_gathered_later = is_updated and backend_of(device).is_asynchronous
        return self.stage == 3 or self.types.master != self.types.compute or is_gathered_later

    def gather(self) -> Collective:
        shard = ((self.shard_size,),)
        return Collective(
            "all_gather", self.sharers, self.sharers, shard, shard * len(self.sharers)
        )

    def scatter(self) -> Collective:
        shard = ((self.shard_size,),)
        shards = shard * len(self.sharers)
        return Collective("reduce_scatter", self.sharers, self.sharers, shards, shard)

    def reduce(self) -> Collective:
        return Collective.all_reduce(self.copies, (self.shard_size,))

    def first_sum(self) -> Collective | None:
        """The exchange that takes the gradients as accumulated, if all its ranks do that alike.

        Those of several pipeline stages do not: one may have more terms than another.
        """
        if {"pp", "all"}.intersection(self.mesh.names):
            return None
        return self.scatter() if self.stage else self.reduce()


def make_buckets(
    plans: Mapping[str, ParameterPlan],
    types: Mapping[str, ParameterTypes],
    blocks: Sequence[str],
    sharding: Sharding,
    rank: int,
) -> list[Bucket]:
    """Every rank gets the same buckets in the same order. Those of other meshes have size 0."""
    groups: dict[tuple[object, ...], list[str]] = {}
    label, filled = "", math.inf
    for name, plan in plans.items():
        block = next((block for block in blocks if name.startswith(f"{block}.")), None)
        module = name.rpartition(".")[0]
        if block is not None:
            label, filled = block, math.inf
        elif filled >= _SMALL and module != label:
            label, filled = module, 0
        filled += math.prod(plan.shape)
        axes = (plan.gradient.axes(Pending), plan.gradient.axes(Split))
        groups.setdefault((label, plan.stored.mesh, axes, types[name]), []).append(name)
    return [
        make_bucket(
            str(key[0]), {name: plans[name] for name in names}, types[names[0]], sharding, rank
        )
        for key, names in groups.items()
    ]


def make_bucket(
    label: str,
    plans: Mapping[str, ParameterPlan],
    types: ParameterTypes,
    sharding: Sharding,
    rank: int,
) -> Bucket:
    gradient = next(iter(plans.values())).gradient
    if rank not in gradient.mesh:
        nothing = dict.fromkeys(plans, Member((0,), 0))
        alone = (rank,)
        return Bucket(label, rank, nothing, types, gradient, 0, 0, alone, alone, alone, False)
    members, size, step = {}, 0, ROW if sharding.exact else ALIGNMENT
    for name, plan in plans.items():
        members[name] = Member(plan.stored.local_shape(plan.shape, rank), size)
        size = _rounded_up(members[name].stop, step)
    mesh, axes = peer_axes(gradient, sharding)
    sharers, copies, replicas = (mesh.group(rank, *along) for along in axes)
    shard_size = _rounded_up(size, step * len(sharers)) // len(sharers)
    stage = sharding.stage if len(sharers) > 1 else 0
    counts = gradient.reduced().is_first_replica(sharers[0])
    peers = sharers, copies, replicas
    return Bucket(
        label, rank, members, types, gradient, stage, shard_size, *peers, counts, sharding.exact
    )


@lru_cache(maxsize=256)
def peer_axes(gradient: Layout, sharding: Sharding) -> tuple[Mesh, list[list[int]]]:
    """A mesh, and its axes along which a bucket's `sharers`, `copies` and `replicas` lie.

    That mesh has two axes for each of the gradient's: across ZeRO's groups, and within one.
    """
    mesh = gradient.mesh
    shared = (sharding.axis, EXPERT_AXIS, CONTEXT_AXIS) if sharding.stage else ()
    shape, axes = list[int](), [list[int](), [], []]
    for (name, size), placement in zip(mesh.sizes.items(), gradient.placements):
        inner = 1
        if isinstance(placement, Pending) and name in shared:
            inner = (sharding.degree or size) if name == sharding.axis else size
        if not isinstance(placement, Split):
            axes[1 if isinstance(placement, Pending) else 2].append(len(shape))
        axes[0].append(len(shape) + 1)
        shape += [size // inner, inner]
    return Mesh(tuple(map(str, range(len(shape)))), tuple(shape), mesh.ranks), axes


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step
