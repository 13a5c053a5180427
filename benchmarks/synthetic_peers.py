"""A stand-in for torch.distributed, with which one process plays one rank of a large job.

The other ranks agree with it about everything. Rank 0 unpickles a message from each of them
wherever a real one would. No tensor travels, and the device is torch's meta device.
"""

import itertools
import math
import pickle
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed

from meshwright.api import planning
from meshwright.api.state.coalescing import CHUNK_BYTES, is_coalesced
from meshwright.backends.cuda import flat_collectives
from meshwright.checkpoint import writing
from meshwright.checkpoint.index import Chunk, Entry
from meshwright.compiler.partition import Partitioner
from meshwright.job import process_groups, process_transport
from meshwright.layout.placement import Split
from meshwright.program.deadlock import Channel, Summary, summarise
from meshwright.runtime.inductor import Compiler

adam = sys.modules["torch.optim.adam"]
META = torch.device("meta")
_DONE = SimpleNamespace(wait=lambda: None)
_HOST = "the group of the hosts"
_ADAM = ("exp_avg", "exp_avg_sq")


class SyntheticPeers:
    """`announced` is what rank 0 broadcasts. It adds to the list, and other ranks read from it.

    Attributes:
        peers: The ranks to which gloo, connecting lazily, would have opened a socket.
        rounds: Messages between hosts that each had to wait for the one before.
        making_up: Seconds spent on making up the peers' messages, which are not this rank's work.
    """

    def __init__(self, rank, size, announced):
        self.rank, self.size, self.announced = rank, size, announced
        self.peers, self.groups, self.rounds, self.making_up = set(), 0, 0, 0.0
        self.group = SimpleNamespace(WORLD=mock.Mock(bound_device_id=META))
        self._arriving = self._run = self._partitioned = None

    def __getattr__(self, name):
        if name.startswith(("all_gather_", "reduce_scatter_", "all_to_all_", "broadcast")):
            assert "object" not in name, f"{name} would send every rank's pickle to every other"
            return lambda *_, **__: _DONE
        return getattr(torch.distributed, name)

    def is_initialized(self):
        return True

    def get_rank(self):
        return self.rank

    def get_world_size(self):
        return self.size

    def get_backend_config(self):
        return "cuda:nccl"

    def new_group(self, ranks=None, timeout=None, backend=None):
        self.groups += 1
        return _HOST if backend == "gloo" else object()

    def split_group(self, split_ranks, timeout):
        return self.new_group()

    def P2POp(self, *_):
        return None

    def batch_isend_irecv(self, operations):
        return [_DONE]

    def irecv(self, tensor, source, group):
        self.peers.add(source)
        self._arriving = tensor
        return _DONE

    def isend(self, tensor, target, group):
        self.peers.add(target)
        self._arriving.copy_(tensor)
        self.rounds += 1
        return _DONE

    def all_reduce(self, tensor, op=None, group=None, async_op=False):
        if group == _HOST:  # a ring
            self.peers.update(((self.rank + 1) % self.size, (self.rank - 1) % self.size))
            self.rounds += 2 * (self.size - 1)
        return _DONE

    def broadcast_object_list(self, items, source, group):
        """Its size and then its bytes go down a binomial tree."""
        bits = [1 << n for n in range((self.size - 1).bit_length())]
        children = [self.rank + bit for bit in bits if self.rank < bit < self.size - self.rank]
        self.peers.update(children, [self.rank - bit for bit in bits if bit <= self.rank][-1:])
        self.rounds += 2 * len(bits)
        if self.rank == 0:
            self.announced.append(pickle.dumps(items[0]))
        else:
            items[0] = pickle.loads(self.announced.pop(0))

    def gather_object(self, item, items, target, group):
        """The sizes go round a ring first."""
        self.rounds += self.size
        own = pickle.dumps(item)
        self.peers.update(range(1, self.size) if items else [0])
        if items:
            began = time.process_time()
            theirs = list(map(pickle.dumps, self._messages_like(item)))
            self.making_up += time.process_time() - began
            items[:] = map(pickle.loads, [own, *theirs])

    def _messages_like(self, item):
        if isinstance(item, Summary):
            return self._summaries()
        if isinstance(item, dict):
            return self._chunks(item)
        if isinstance(item, tuple) and isinstance(item[0], dict):  # who has which state
            names, outline = self._run[0].shapes, dict.fromkeys(("step", *_ADAM), writing.TENSOR)
            states = {(name, key): torch.float32 for name in names for key in _ADAM}
            return [(dict.fromkeys(names, outline), states), *[({}, {})] * (self.size - 2)]
        return [item] * (self.size - 1)

    def _buckets(self, rank):
        return self._buckets_for(*self._run, rank)

    def _firsts(self):
        """The first rank of each pipeline stage."""
        return range(0, self.size, self.size // self._run[1].mesh.sizes.get("pp", 1))

    def _summaries(self):
        """Those of each stage's first rank, moved to the other ranks' own channels."""
        (partitioner, unsharded), mesh, found = self._partitioned, self._run[1].mesh, []
        for first in self._firsts():
            program = self._program(partitioner, self._buckets(first), first, unsharded)
            summary = summarise(first, [(e.collective, e.dtype) for e in program.exchanges()])
            channels = {}
            for group in {e.collective.to for e in set(program.exchanges())} - {()}:
                ends = zip(mesh.coordinate(group[0]), mesh.coordinate(group[-1]))
                groups = mesh.groups(*(axis for axis, (a, b) in enumerate(ends) if a != b))
                by_group = zip(groups, map(Channel.of, groups))
                channels[Channel.of(group)] = {r: c for own, c in by_group for r in own}
            for shift in range(self._firsts().step):
                moved = [
                    channels[c][first + shift]
                    if c.members is not None
                    else Channel(c.first + shift, c.last + shift)
                    for c, *_ in summary.uses
                ]
                uses = (use._replace(channel=c) for use, c in zip(summary.uses, moved))
                found.append(summary._replace(uses=tuple(uses)))
        return found[1:]

    def _chunks(self, own):
        """As many as the real ranks would list: a stretch of rows may need three."""
        record = next(chunk.record for entry in own.values() for chunk in entry.chunks)
        found = [{} for _ in range(self.size - 1)]
        writers = itertools.cycle(found)
        for bucket in (b for first in self._firsts() for b in self._buckets(first) if b.size):
            for name, (shape, _) in bucket.members.items():
                plan, elements = self._run[1].parameters[name], math.prod(shape)
                shards = math.prod(plan.stored.mesh.shape[a] for a in plan.stored.axes(Split))
                count, boxes = math.ceil(4 * elements / CHUNK_BYTES), 1
                if not is_coalesced(bucket):
                    count, boxes = 1 + elements // bucket.shard_size, 3 if bucket.stage else 1
                for stored in f"model.{name}", *(f"optimizer.{name}.{key}" for key in _ADAM):
                    for writer in itertools.islice(writers, count * shards):
                        chunks = (Chunk((0,) * len(shape), shape, record),) * boxes
                        writer[stored] = Entry(plan.shape, "float32", chunks)
        return found

    @contextmanager
    def installed(self):
        self._buckets_for, self._program = planning.buckets_for, Partitioner.program

        def buckets_for(task, plan, sharding, rank):
            self._run = task, plan, sharding
            return self._buckets(rank)

        def program(partitioner, buckets, rank, unsharded=False):
            self._partitioned = partitioner, unsharded
            return self._program(partitioner, buckets, rank, unsharded)

        with ExitStack() as stack:
            for owner, name, value in (
                *((m, "dist", self) for m in (process_transport, process_groups, flat_collectives)),
                (process_transport, "local_device", lambda: META),
                (planning, "buckets_for", buckets_for),
                (Partitioner, "program", program),
                (Compiler, "function", _blank_results),
                (adam, "_device_dtype_check_for_fused", lambda parameter: None),
                (writing, "_own_copy", lambda data: data.to(META)),
            ):
                stack.enter_context(mock.patch.object(owner, name, value))
            stack.enter_context(_ReadableMetaTensors())
            yield


def _blank_results(compiler, graph):
    types = [value.type for value in graph.outputs]
    return lambda *_: [torch.empty(shape, dtype=dtype, device=META) for shape, dtype in types]


class _ReadableMetaTensors(torch.overrides.TorchFunctionMode):
    """Read from the host, their numbers are 0 and their flags are true."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        leaves = name == "to" and "cpu" in args[1:]
        if (leaves or name in ("item", "tolist", "__bool__", "__float__")) and args[0].is_meta:
            blank = torch.full(args[0].shape, name == "__bool__", dtype=args[0].dtype)
            return func(blank, *args[1:], **kwargs)
        return func(*args, **kwargs)
