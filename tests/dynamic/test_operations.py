"""Operations on operands in random layouts give one device's results and gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_same, mesh_of, random_placements, whole
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")


def ids(high, *shape):
    return lambda: torch.randint(high, shape)


def write_through_a_slice(x, y):
    x = x * 1
    x[1:3, 2] = y
    return x


def write_to_the_base_of_a_view(x):
    x = x * 1
    column, flat = x[:, 1], x.view(-1)
    x.mul_(x.detach() + 2)
    return column, flat


def write_through_nested_views(x):
    x = x * 1
    other = x[2]
    x.t()[1:4].unsqueeze(0)[:, ::2].tanh_()
    return x, other + 0


def write_to_a_partial_sum(x, w):
    return F.relu(F.linear(x, w).add_(1), inplace=True)


def write_to_a_plain_tensor(x):
    out = torch.zeros(7, 3, dtype=x.dtype)
    out[1:6] = x
    return out.sin()


def write_by_mask(x, y):
    x = x * 1
    chosen = y > 0
    x[chosen] = x[chosen] * 3
    return x


def branch_on_data(x):
    return x.exp() if x.sum() > 0 else x.cos() * x.argmax().item()


def rotate(x):
    turns = torch.polar(torch.ones(3, dtype=x.dtype), torch.arange(3.0, dtype=x.dtype))
    return torch.view_as_real(torch.view_as_complex(x.reshape(5, 3, 2).contiguous()) * turns)


def batch_norm(x, w, b):
    mean, variance = torch.zeros(3, dtype=x.dtype), torch.ones(3, dtype=x.dtype)
    return F.batch_norm(x, mean, variance, w, b, training=True), mean, variance


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def masked(q, k, v, mask):
    visible = (mask > 0) | torch.eye(5, dtype=torch.bool)
    return F.scaled_dot_product_attention(q, k, v, visible)


def change_shape_in_place(x):
    x = x * 1
    before = x.detach()[0]
    x.transpose_(0, 2).swapaxes_(0, 1).unsqueeze_(1).swapdims_(1, 3).squeeze_(3)
    return x.mul_(2), before


def packed(x, w):
    lengths = (x.detach()[0, :, 0] * 0).long() + torch.tensor([4, 2, 1])
    sequence = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
    state = torch.zeros(1, 3, 2, dtype=x.dtype)
    options = (False, 1, 0.0, True, False)
    data, _ = torch.rnn_tanh(sequence.data, sequence.batch_sizes, state, [w, w * 2], *options)
    return torch.nn.utils.rnn.pad_packed_sequence(sequence._replace(data=data))[0]


def spectra(x, window):
    options = {"hop_length": 3, "win_length": 6, "return_complex": True}
    return (
        torch.stft(x, 8, window=window, **options).abs(),
        x[0].stft(8, center=False, normalized=True, onesided=False, **options).imag,
        torch.stft(x, 8, window=window, center=False, align_to_window=True, **options).real,
    )


def diagonals(x):
    return (x * 1).fill_diagonal_(2), (x * 1).fill_diagonal_(3, wrap=True)


CASES = {
    "shapes changed in place": (change_shape_in_place, (3, 4, 5)),
    "quantiles": (lambda x, q: x.quantile(q.detach().sigmoid(), 1), (4, 5), (3,)),
    "split at indices": (lambda x, i: x.tensor_split(i.sort().values, 1), (3, 6), ids(6, 2)),
    "packed sequences": (packed, (4, 3, 2), (2, 2)),
    "stft": (spectra, (3, 20), (6,)),
    "filled diagonals": (diagonals, (8, 3)),
    "linear": (F.linear, (3, 5, 4), (6, 4), (6,)),
    "vector times matrix": (torch.matmul, (5,), (5, 3)),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), (3, 4, 5), (3, 2, 5)),
    "broadcast": (lambda a, b, c: (a * b - c).sigmoid() / 2, (3, 1, 5), (4, 5), ()),
    "mean": (lambda x: (x.mean(), x.mean(0), x.sum((0, 2), keepdim=True)), (3, 4, 5)),
    "one row": (lambda x: (x.mean(), x.amax(0), x.softmax(0)), (1, 4)),
    "extremes": (lambda x: (*x.max(1), x.amin(), x.argmin(0), x.norm(), x.var(0)), (5, 6)),
    "uneven reshapes": (lambda x: x.reshape(3, 4, 5).transpose(0, 1).reshape(-1, 3), (12, 5)),
    "fused split": (lambda x: torch.cat(x.split([4, 2, 2], -1)[::-1], -1), (3, 8)),
    "stack": (lambda a, b: torch.stack([a, b], 1).unbind(0), (3, 5), (3, 5)),
    "slices": (lambda x: F.pad(x[1:, ::2], (1, 2))[-1].repeat(2, 1), (5, 6)),
    "expand": (lambda x: x.expand(2, 4, 5) + 0, (4, 1)),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=1), (7, 4), ids(7, 3, 5)),
    "cross entropy": (lambda x, y: F.cross_entropy(x, y, ignore_index=2), (9, 7), ids(7, 9)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), (3, 5, 6), (6,), (6,)),
    "rms norm": (lambda x, w: F.rms_norm(x, (6,), w), (3, 5, 6), (6,)),
    "batch norm": (batch_norm, (5, 3, 4), (3,), (3,)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w), (3, 4, 5), (4,)),
    "convolution": (
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b), 2),
        (3, 2, 6, 6),
        (5, 2, 3, 3),
        (5,),
    ),
    "grouped attention": (causal, (3, 6, 5, 4), (3, 3, 5, 4), (3, 3, 5, 4)),
    "masked attention": (masked, *[(2, 3, 5, 4)] * 3, ids(2, 2, 1, 5, 5)),
    "recomputed attention": (
        lambda q: checkpoint(causal, q, q, q, use_reentrant=False),
        (2, 3, 5, 4),
    ),
    "indexing": (lambda x, i: (x[i], x[:, i], x.index_select(1, i)), (5, 6), ids(5, 4)),
    "gather": (lambda x, i: (x.gather(1, i), x.gather(1, i[:, :1])), (5, 6), ids(6, 5, 3)),
    "sorting": (lambda x: (*x.topk(2), x.cumsum(0), x.flip(0).tril()), (5, 6)),
    "no rule": (lambda x: (torch.linalg.inv(x), x.diagonal(), x.unfold(0, 2, 1)), (4, 4)),
    "shapes from data": (lambda x: (x[x > 0], x.nonzero(), x.long().unique()), (5, 3)),
    "casts": (lambda x: (x.long(), x.bool().any(), torch.zeros_like(x) + x.new_ones(3)), (5, 3)),
    "complex": (rotate, (5, 6)),
    "write through a slice": (write_through_a_slice, (5, 4), (2,)),
    "write to the base of a view": (write_to_the_base_of_a_view, (5, 4)),
    "write through nested views": (write_through_nested_views, (5, 6)),
    "write to a partial sum": (write_to_a_partial_sum, (2, 3, 5), (4, 5)),
    "write to a plain tensor": (write_to_a_plain_tensor, (5, 3)),
    "write by mask": (write_by_mask, (5, 4), (5, 4)),
    "branch on data": (branch_on_data, (5, 3)),
}


def results_and_gradients(function, inputs):
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    trained = [result for result in results if result.requires_grad]
    seeds = [torch.arange(r.numel(), dtype=r.dtype).view(r.shape).cos() for r in trained]
    torch.autograd.backward(trained, seeds)
    return [*results, *(tensor.grad for tensor in inputs)]


def marked(tensor, mesh, placements):
    """The terms of a partial sum differ, and none is the value."""
    found = mw.shard_tensor(tensor.detach(), mesh, placements)
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            found.to_local().add_(1 - 2 * mesh.get_rank_by_dim_and_process_id(axis, mesh.rank))
    return found.requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("case", CASES)
def test_an_operation_matches_one_device_in_any_layout(case):
    function, *specs = CASES[case]

    def script(job):
        mesh, rng = mesh_of(job, [[3, 1], [0, 4]]), random.Random(case)
        for trial in range(8):
            torch.manual_seed(trial)
            plain = [
                s() if callable(s) else torch.randn(s).double().requires_grad_() for s in specs
            ]
            layouts = [random_placements(rng, mesh, tensor) for tensor in plain]
            inputs = [marked(t, mesh, placements) for t, placements in zip(plain, layouts)]
            if len(inputs) > 1 and trial % 4 == 3:
                stays = rng.randrange(len(inputs))
                inputs[stays] = plain[stays].detach().requires_grad_(plain[stays].requires_grad)
            found = results_and_gradients(function, inputs)
            for ours, theirs in zip(found, results_and_gradients(function, plain), strict=True):
                assert_same(ours, theirs, str(layouts))
            for ours, theirs in zip(inputs, plain):
                assert_same(ours, theirs, "an input has changed")

    simulate({"dp": 5}, script)


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("placements", [[0, None], [None, 1], [0, 1], [1, 1]], ids=str)
def test_norms_keep_a_split_batch_or_sequence_and_do_not_communicate(workers, norm, placements):
    def script():
        mesh = mw.init_mesh(dp=2, tp=2)
        wanted = tuple(mw.Replicate() if dim is None else mw.Shard(dim) for dim in placements)
        torch.manual_seed(0)
        plain = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), (8,))]
        x, weight = mw.shard_tensor(plain[0], mesh, wanted), mw.shard_tensor(plain[1], mesh, [])
        function = F.layer_norm if norm == "layer" else F.rms_norm
        with mw.record_collectives(mesh) as traffic:
            found = results_and_gradients(lambda x, w: function(x, (8,), w).sin(), [x, weight])
            _, *statistics = torch.native_layer_norm(x, (8,), weight, None, 1e-5)
        assert traffic == []
        expected = results_and_gradients(lambda x, w: function(x, (8,), w).sin(), plain)
        expected += torch.native_layer_norm(plain[0], (8,), plain[1], None, 1e-5)[1:]
        for ours, theirs in zip([*found, *statistics], expected, strict=True):
            assert_same(ours, theirs)
        assert {tensor.placements for tensor in (*found[:2], *statistics)} == {wanted}
        assert [tensor.shape for tensor in statistics] == [(3, 5, 1)] * 2

    workers(4).run(script)


def test_the_norms_that_cuda_fuses_keep_the_batch_split():
    def script(mesh):
        torch.manual_seed(0)
        plain = [torch.randn(shape, requires_grad=True) for shape in ((5, 3), (3,), (3,))]
        x, w, b = (mw.shard_tensor(t, mesh, [mw.Shard(0)] * (t.ndim - 1)) for t in plain)
        found = results_and_gradients(
            lambda *inputs: torch.cudnn_batch_norm(*inputs, None, None, True, 0.1, 1e-5)[0],
            [x, w, b],
        )
        expected = results_and_gradients(lambda x, *w: F.batch_norm(x, None, None, *w, True), plain)
        seed = torch.randn(5, 3)
        expected += torch.autograd.grad(F.rms_norm(plain[0], (3,), plain[1], 1e-5), plain[:2], seed)
        with torch.no_grad():
            _, spread = torch.ops.aten._fused_rms_norm(x, [3], w, 1e-5)
            seed = mw.shard_tensor(seed, mesh, [mw.Shard(0)])
            found += torch.ops.aten._fused_rms_norm_backward(seed, x, [3], spread, w, [True, True])
        assert (spread.shape, spread.placements) == ((5, 1), (mw.Shard(0),))
        assert found[0].placements == found[-2].placements == (mw.Shard(0),)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)

    simulate({"dp": 2}, script)


def test_the_mean_of_uneven_and_empty_shards_is_the_global_one():
    def script(mesh):
        rows = torch.arange(12.0).view(3, 4)
        return [mw.shard_tensor(x, mesh, [mw.Shard(0)]).mean().item() for x in (rows, rows[:1])]

    assert simulate({"dp": 2}, script) == [[5.5, 1.5]] * 2


def test_a_write_to_the_local_piece_is_seen_after_a_gather():
    def script(mesh):
        x = (mw.shard_tensor(torch.ones(4, 2), mesh, [mw.Shard(0)]) * 1).t()
        before = x.cumsum(1)[0, -1].item()
        x.to_local().mul_(2)
        return before, x.cumsum(1)[0, -1].item()

    assert simulate({"dp": 2}, script) == [(4, 8)] * 2


def test_one_rank_of_the_mesh_may_read_and_print_a_loss_alone():
    def script(mesh):
        loss = mw.shard_tensor(torch.arange(6.0), mesh, [mw.Shard(0)]).sum()
        return (f"{loss:.1f}", float(loss), "shape=[]" in str(loss)) if mesh.is_main else None

    assert simulate({"dp": 2}, script) == [("15.0", 15.0, True), None]


def test_distributed_numbers_make_a_tensor_and_what_needs_raw_memory_is_refused():
    def numbers(x):
        return [torch.tensor([each, each]) for each in (x.sum(), x.argmax(), x.max() > 0)]

    def script(mesh):
        x = mw.shard_tensor(plain, mesh, [mw.Shard(0)])
        torch.testing.assert_close(numbers(x), numbers(plain))
        for action in (lambda: x.apply_(abs), x.share_memory_, x.to_sparse, x.__dlpack__):
            with pytest.raises(mw.InputError, match="unshard_dtensor"):
                action()

    plain = torch.arange(6.0)
    simulate({"dp": 2}, script)


def test_inference_mode_and_autocast_match_one_device():
    def script(mesh):
        torch.manual_seed(0)
        x, w = torch.randn(3, 2, 4), torch.randn(6, 4)
        split = mw.shard_tensor(torch.nn.Parameter(w), mesh, [mw.Shard(0)])
        with torch.inference_mode():
            assert_same(F.linear(x, split)[1].softmax(-1), F.linear(x, w)[1].softmax(-1))
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(F.linear(x, split), F.linear(x, w))

    simulate({"tp": 2}, script)


def test_attention_inside_torchs_own_transformer_layer_matches_one_device():
    def script(mesh):
        def build():
            torch.manual_seed(0)
            return torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

        reference, layer, x = build(), mw.shard_layer(build(), mesh), torch.randn(3, 5, 8)
        with mw.record_collectives(mesh) as traffic:
            found = layer(mw.reshard(x, mesh, [mw.Shard(0)]))
        assert traffic == []
        assert_same(found, reference(x))

    simulate({"dp": 2}, script)


def test_an_index_out_of_range_raises_on_every_rank():
    def script(job):
        mesh = mesh_of(job, [0, 1])
        table = mw.shard_tensor(torch.ones(4, 2), mesh, [mw.Shard(0)])
        with pytest.raises(mw.InputError, match="outside the 4 rows"):
            F.embedding(mw.shard_tensor([0, 4], mesh, [mw.Shard(0)]), table)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            table @ table
        return whole(table).sum().item()

    assert simulate({"dp": 3}, script) == [8.0] * 3


def test_an_operation_that_comes_again_follows_its_new_layouts_and_numbers():
    def script(mesh):
        torch.manual_seed(0)
        x, w = torch.rand(6, 4) + 1, torch.randn(4, 4)
        for placement in [mw.Shard(0), mw.Partial(), mw.Shard(1), mw.Replicate()] * 2:
            split = mw.shard_tensor(x, mesh, [placement])
            for number in 1.0, 0.0, 2.5, 2:
                assert_same(split**number, x**number)
                assert_same((split + number) * number @ w, (x + number) * number @ w)

    simulate({"tp": 2}, script)


def test_linear_layers_serve_second_derivatives_and_forward_mode(workers):
    def derivatives(x, w):
        (slope,) = torch.autograd.grad(F.linear(x, w).tanh().sum(), x, create_graph=True)
        with forward_ad.dual_level():
            dual = F.linear(forward_ad.make_dual(x.detach(), x.detach().cos()), w.detach())
            tangent = forward_ad.unpack_dual(dual).tangent
        return *torch.autograd.grad(slope.square().sum(), (x, w)), tangent, F.linear(x, w).relu_()

    def script():
        mesh = mw.init_mesh(tp=4)
        torch.manual_seed(0)
        plain = [torch.randn(shape, requires_grad=True) for shape in ((3, 2, 4), (5, 4))]
        for dims in (0, None), (None, 0), (2, 1), (1, 0):
            places = ([mw.Replicate() if dim is None else mw.Shard(dim)] for dim in dims)
            split = [mw.shard_tensor(t, mesh, at) for t, at in zip(plain, places)]
            for ours, theirs in zip(derivatives(*split), derivatives(*plain), strict=True):
                assert_same(ours, theirs.detach())

    workers(4).run(script)


def test_a_list_operation_writes_through_views_that_overlap():
    def script(mesh):
        plain = torch.arange(12.0).view(3, 4)
        for x in (split := mw.shard_tensor(plain, mesh, [mw.Shard(0)]), plain):
            torch._foreach_add_([x[0], x[0], x[:2], x[1:]], 1.0)
        assert_same(split, plain)

    simulate({"tp": 4}, script)


def test_the_largest_of_each_tensor_in_a_list_is_that_of_the_whole_tensor():
    def script(mesh):
        x = mw.shard_tensor(torch.arange(8.0), mesh, [mw.Shard(0)])
        (largest,) = torch._foreach_max([x])
        return largest.shape, largest.item()

    assert simulate({"tp": 2}, script) == [((), 7.0)] * 2
