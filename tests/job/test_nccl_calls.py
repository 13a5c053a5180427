"""The calls that the real transport makes of torch.distributed when its back end is NCCL."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from meshwright._torch import has_unfinished_nccl_work
from meshwright.backends.cuda import flat_collectives
from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Collective
from meshwright.errors import MeshError
from meshwright.job import process_groups, process_transport
from meshwright.job.launcher import RankInfo
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import Mesh

RANK, SIZE, DEVICE = 137, 1024, torch.device("meta")
MESH = Mesh.of({"pp": 8, "dp": 16, "cp": 1, "tp": 8})
TP = MESH.group(RANK, 3)


@pytest.fixture
def job(monkeypatch):
    """One rank of a job. A split gives the group's ranks, and a number of its own."""
    dist = mock.MagicMock(**{"get_rank.return_value": RANK, "get_world_size.return_value": SIZE})
    dist.P2POp = lambda operation, tensor, peer, group: (operation, peer, group)
    dist.isend, dist.irecv = "send", "receive"

    def split_group(split_ranks, timeout):
        assert sorted(rank for ranks in split_ranks for rank in ranks) == list(range(SIZE))
        return next(
            (*ranks,) for ranks in split_ranks if RANK in ranks
        ), dist.split_group.call_count

    dist.split_group.side_effect = split_group
    for module in process_transport, process_groups, flat_collectives:
        monkeypatch.setattr(module, "dist", dist)
    monkeypatch.setattr(process_transport, "backend_of", lambda _: backend_of("cuda"))
    transport = process_transport.ProcessTransport(DEVICE)
    mesh = ProcessMesh.of(MESH, transport)
    mesh.open_groups()
    return SimpleNamespace(dist=dist, transport=transport, mesh=mesh)


def calls_of(job, collective, tensors=None, **options):
    job.dist.reset_mock()
    tensors = (
        [torch.empty(s, device=DEVICE) for s in collective.sent] if tensors is None else tensors
    )
    job.results = job.transport.start(collective, tensors, torch.float32, **options)()
    return [call for call in job.dist.mock_calls if "(" not in call[0]]


def test_each_axis_costs_one_split_and_the_hosts_have_one_gloo_group(job):
    assert job.dist.split_group.call_count == 2 + 4
    assert job.dist.new_group.call_args_list == [mock.call(backend="gloo", timeout=None)]
    for axis in range(4):
        assert job.mesh.get_group(axis)[0] == MESH.group(RANK, axis)
    assert job.dist.split_group.call_count == 2 + 4


def test_sends_up_and_down_a_pipeline_have_a_communicator_each(job):
    peers, shapes = (RANK - 128, RANK + 128), ((4,), (4,))
    up, down = calls_of(job, Collective("transfer", peers, peers, shapes, shapes))
    everyone = tuple(range(SIZE))
    assert up == mock.call.batch_isend_irecv(
        [("receive", peers[0], (everyone, 1)), ("send", peers[1], (everyone, 1))]
    )
    assert down == mock.call.batch_isend_irecv(
        [("receive", peers[1], (everyone, 2)), ("send", peers[0], (everyone, 2))]
    )


def test_an_all_to_all_is_one_call_on_its_own_group_with_no_copy(job):
    going, coming = [0, 1, 2, 3, 4, 5, 6, 7], [3] * 8
    rows = torch.empty(sum(going), 2, device=DEVICE)
    shapes = (tuple((n, 2) for n in side) for side in (going, coming))
    exchange = Collective("all_to_all", TP, TP, *shapes)
    ((name, (_, sent, *sizes, group), _),) = calls_of(job, exchange, rows.split(going))
    assert (name, sizes, group[0]) == ("all_to_all_single", [[6] * 8, [2 * n for n in going]], TP)
    assert sent.untyped_storage() is rows.untyped_storage()


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
def test_uneven_pieces_are_padded_for_one_collective(job, kind):
    shapes, own = ((5,),) * 6 + ((2,), (0,)), ((5,),)
    sides = (own, shapes) if kind == "all_gather" else (shapes, own)
    ((name, arguments, _),) = calls_of(job, Collective(kind, TP, TP, *sides))
    assert name.startswith(kind) and arguments[-1][0] == TP
    assert sorted(tensor.numel() for tensor in arguments[:2]) == [5, 40]
    assert [tuple(result.shape) for result in job.results] == list(sides[1])


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16])
def test_a_type_that_nccl_lacks_travels_as_a_wider_one(job, dtype):
    gather = Collective("all_gather", TP, TP, ((3,),), ((3,),) * 8)
    results = job.transport.start(gather, [torch.empty(3, dtype=dtype, device=DEVICE)], dtype)()
    assert {tensor.dtype for tensor in job.dist.mock_calls[-2].args[:2]} == {torch.int32}
    assert [result.dtype for result in results] == [dtype] * 8


def test_a_bucket_is_gathered_in_place(job):
    bucket = torch.empty(8, 16, device=DEVICE)
    gather = Collective("all_gather", TP, TP, ((16,),), ((16,),) * 8)
    ((_, (received, sent, _), _),) = calls_of(job, gather, [bucket[1]], into=bucket)
    assert received.untyped_storage() is sent.untyped_storage() is bucket.untyped_storage()
    assert (received.shape, sent.storage_offset()) == ((128,), 16)


def test_a_blocking_agreement_takes_ten_rounds_among_1024_hosts(job):
    job.dist.isend, job.dist.irecv = mock.Mock(), mock.Mock()
    job.transport.largest(1)
    targets = [call.args[1] for call in job.dist.isend.call_args_list]
    assert targets == [(RANK + 2**n) % SIZE for n in range(10)]


@pytest.mark.parametrize(
    ("active", "waits"),
    [
        (None, False),
        (["nccl:send 0->1", "nccl:recv 0<-1"], False),
        (["nccl:send 0->1", "nccl:recv 0<-1", "nccl:coalesced"], True),
        (["nccl:all_reduce"], True),
    ],
)
def test_a_pipeline_s_old_sends_do_not_make_a_rank_seem_to_wait(monkeypatch, active, waits):
    record = {"entries": [{"profiling_name": name} for name in active]} if active else {}
    dump = mock.Mock(return_value=json.dumps(record).encode())
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", dump, raising=False)
    assert has_unfinished_nccl_work() == waits


@pytest.mark.parametrize(
    "words",
    [
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 59000",
        "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1",
    ],
)
def test_ranks_on_one_gpu_are_told_so_by_any_release_of_nccl(words):
    refusal = torch.distributed.DistBackendError(f"NCCL error, invalid usage\nLast error:\n{words}")
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(process_groups, "_allow_many_sockets"),
        mock.patch.object(torch.distributed, "init_process_group", side_effect=refusal),
        pytest.raises(MeshError, match="several processes were started on one GPU"),
    ):
        process_groups.start_default_group(RankInfo(1, 2, 1, 2), None)
