"""Inductor's Triton kernels: run by Triton's interpreter, and compiled for an H100."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
from support.compare import check, on_mesh, on_one_device
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.fp8 import assert_exactly_fp8
from support.masks import PACKED
from support.zoo import tiny_model, token_batch

from meshwright.backends.cuda.backend import CudaBackend
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.triton
MODELS = {
    "llama": (partial(tiny_model, num_hidden_layers=1), token_batch(2, 16), {}),
    "mixtral": (
        partial(tiny_model, "mixtral", num_hidden_layers=1, num_local_experts=4),
        token_batch(2, 16),
        {},
    ),
    "dit": (partial(tiny_dit, num_layers=1), latent_batch(rows=2), DIFFUSION),
}
COMPILER = """
import json, sys
from torch._inductor.codecache import PyCodeCache

found = {}
for name, source in json.load(sys.stdin):
    kernel = getattr(PyCodeCache.load(source), name)
    kernel.precompile(warm_cache_only=True)
    found[source] = [
        (result.kernel.metadata.target.arch, result.kernel.asm["cubin"][:4].hex())
        for result in kernel.compile_results
    ]
print(json.dumps(list(found.values())))
"""


@pytest.fixture
def kernels(monkeypatch):
    """The source of each kernel that Inductor loads, with its name. C++ is refused."""
    from torch._inductor.async_compile import AsyncCompile

    def load(self, name, source, *args, **kwargs):
        found[source] = name
        return true(self, name, source, *args, **kwargs)

    def refuse(self, types, source):
        pytest.fail(f"a graph for a CUDA device needs a C++ compiler for:\n{source}")

    found, true = {}, AsyncCompile.triton
    monkeypatch.setattr(AsyncCompile, "triton", load)
    monkeypatch.setattr(AsyncCompile, "cpp_pybinding", refuse)
    return found


def test_a_compiled_run_has_the_numbers_of_plain_pytorch(kernels):
    batches = [token_batch(2, 19, seed, padded=True) for seed in range(2)]
    check({"tp": 2}, MODELS["llama"][0], batches, device="cuda", compile=True)
    assert len(kernels) > 10


def test_chunks_of_logits_and_tiles_of_attention_compile(kernels, monkeypatch):
    monkeypatch.setattr(CudaBackend, "masked_rows", 4)
    monkeypatch.setattr(CudaBackend, "chunk_rows", 10)
    make_model = partial(tiny_model, num_hidden_layers=1, vocab_size=1030)
    check({"dp": 1}, make_model, [token_batch(2, 9, padded=True)], device="cuda", compile=True)
    assert any("1030" in source for source in kernels)


def test_the_spans_of_a_mask_enter_compiled_code_from_the_host(kernels, monkeypatch):
    def script(mesh):
        return on_mesh(mesh, make_model, PACKED, compile=True, precision="bf16", micro_batches=2)

    calls, kernel = [], CudaBackend.varlen_attention
    monkeypatch.setattr(CudaBackend, "varlen_attention", lambda *a: calls.append(a) or kernel(*a))
    make_model = partial(tiny_model, num_hidden_layers=1, use_cache=False)
    (record,) = simulate({"dp": 1}, script, device="cuda")
    assert record.losses == pytest.approx(on_one_device(make_model, PACKED).losses, rel=2**-6)
    assert len(calls) == 4 and kernels


def test_compiled_products_in_fp8_have_the_bits_of_one_cpu(kernels):
    assert_exactly_fp8({"tp": 2}, {"compile": True}, device="cuda")
    assert any("fp8e4nv" in source for source in kernels)


@pytest.mark.parametrize(("model", "precision"), [*((m, "bf16") for m in MODELS), ("llama", "fp8")])
def test_the_kernels_of_a_step_compile_for_sm_90(model, precision, kernels):
    make_model, batch, options = MODELS[model]

    def script(mesh):
        return on_mesh(mesh, make_model, [batch], compile=True, precision=precision, **options)

    (record,) = simulate({"dp": 1}, script, device="cuda")
    plain = on_one_device(make_model, [batch], **options)
    assert record.losses == pytest.approx(plain.losses, rel=2**-6)

    # Triton decides at its import whether it interprets or compiles.
    done = subprocess.run(
        [sys.executable, "-c", COMPILER],
        input=json.dumps([(name, source) for source, name in kernels.items()]),
        env=os.environ | {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)
    assert len(binaries) == len(kernels) > 10
    assert all(own and {*map(tuple, own)} == {(90, b"\x7fELF".hex())} for own in binaries)
