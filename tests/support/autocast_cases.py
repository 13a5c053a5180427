"""Operations under autocast, each with the type of its result on CUDA.

A case takes `h`, a positive 16-bit matrix, and `x`, an fp32 one of the same shape.
"""

import torch
import torch.nn.functional as F

LOW, FP32 = "low", "fp32"


def _turned_off(h, x):
    with torch.autocast(h.device.type, enabled=False):
        return h.exp().sum(-1)


def _turned_off_for_cuda(h, x):
    with torch.autocast("cuda", enabled=False):
        return h.pow(2)


def _fp32_region(h, x):
    with torch.autocast(h.device.type, enabled=False):
        return x @ x.new_ones(8, 8)


def _image(t):
    return t.view(-1, 2, 2, 2)


def _ids(h):
    return torch.arange(h.shape[1], device=h.device).expand(h.shape) // 2


UNARY = "acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan"
CASES = {
    **{name: (FP32, lambda h, x, name=name: getattr(torch, name)(h)) for name in UNARY.split()},
    "a method": (FP32, lambda h, x: h.exp()),
    "h ** 2": (FP32, lambda h, x: h**2),
    "h ** h": (FP32, lambda h, x: h**h),
    "2 ** h": (FP32, lambda h, x: 2**h),
    "1 / h": (FP32, lambda h, x: 1 / h),
    "square": (FP32, lambda h, x: h.square()),
    "an alias": (FP32, lambda h, x: torch.special.expm1(h) * h.arccos()),
    "softplus": (FP32, lambda h, x: F.softplus(h)),
    "sum": (FP32, lambda h, x: h.sum(-1)),
    "cumsum": (FP32, lambda h, x: h.cumsum(1)),
    "softmax": (FP32, lambda h, x: h.softmax(-1)),
    "softmin": (FP32, lambda h, x: F.softmin(h, -1)),
    "log_softmax": (FP32, lambda h, x: F.log_softmax(h, -1)),
    "logsumexp": (FP32, lambda h, x: h.logsumexp(-1)),
    "norm": (FP32, lambda h, x: h.norm(dim=-1)),
    "linalg.norm": (FP32, lambda h, x: torch.linalg.norm(h, dim=-1)),
    "normalize": (FP32, lambda h, x: F.normalize(h)),
    "cosine_similarity": (FP32, lambda h, x: F.cosine_similarity(h, h.exp().to(h.dtype))),
    "layer_norm": (FP32, lambda h, x: F.layer_norm(h, (8,))),
    "group_norm": (FP32, lambda h, x: F.group_norm(h, 2)),
    "l1_loss": (FP32, lambda h, x: F.l1_loss(h, 2 * h, reduction="none")),
    "sum with a type": (LOW, lambda h, x: h.sum(-1, dtype=h.dtype)),
    "softmax with a type": (LOW, lambda h, x: torch.softmax(h, -1, h.dtype)),
    "log_softmax with a type": (LOW, lambda h, x: F.log_softmax(h, -1, dtype=h.dtype)),
    "in place": (LOW, lambda h, x: h.clone().exp_()),
    "out": (LOW, lambda h, x: torch.exp(h.detach(), out=torch.empty_like(h))),
    "mean": (LOW, lambda h, x: h.mean(-1)),
    "sqrt": (LOW, lambda h, x: h.sqrt()),
    "h / 3": (LOW, lambda h, x: h / 3),
    "matmul": (LOW, lambda h, x: x @ x.new_ones(8, 8)),
    "linear": (LOW, lambda h, x: F.linear(x, x.new_ones(3, 8))),
    "einsum": (LOW, lambda h, x: torch.einsum("ij,ij->ij", x, x)),
    "mv": (LOW, lambda h, x: torch.mv(x, x.new_ones(8))),
    "vecdot": (LOW, lambda h, x: torch.linalg.vecdot(x, x)),
    "same padding": (LOW, lambda h, x: F.conv2d(_image(x), x.new_ones(1, 2, 1, 1), padding="same")),
    "addcmul": (FP32, lambda h, x: torch.addcmul(h, h, x)),
    "addcmul, all low": (LOW, lambda h, x: torch.addcmul(h, h, h)),
    "scatter_add": (FP32, lambda h, x: h.scatter_add(1, _ids(h), x)),
    "tensordot": (LOW, lambda h, x: torch.tensordot(h, h.new_ones(8, 2), 1)),
    "cat": (FP32, lambda h, x: torch.cat([h, x], 1)),
    "reflection": (LOW, lambda h, x: F.pad(_image(h), (1, 1, 1, 1), "reflect")),
    "replication": (LOW, lambda h, x: F.pad(_image(h), (1, 1, 1, 1), "replicate")),
    "max_pool3d": (LOW, lambda h, x: F.max_pool3d(_image(h)[:, None], 2)),
    "turned off": (LOW, _turned_off),
    "turned off for CUDA": (LOW, _turned_off_for_cuda),
    "fp32 where it is off": (FP32, _fp32_region),
}


def operands(low, device="cpu"):
    x = torch.rand(4, 8, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    return x.flip(1).to(device, low), x.to(device)


class Cases(torch.nn.Module):
    def forward(self, h, x):
        return {name: function(h, x) for name, (_, function) in CASES.items()}


def results_on(mesh, low, mode):
    """Of a run's `predict`, with fp32 weights."""
    import meshwright as mw

    precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}[low]
    strategy = mw.Strategy(compile=False, precision=precision, autocast=True)
    model, batch = Cases(), operands(low)
    model.weight = torch.nn.Parameter(torch.ones(()))

    def forward(model, batch):
        found = model(*batch)
        return {"loss": model.weight * batch[1].mean(), **found}

    run = mw.distribute(
        model,
        None,
        batch,
        mesh,
        forward_fn=forward,
        loss_fn=lambda output, _: output["loss"],
        strategy=strategy,
        mode=mode,
    )
    return {name: found for name, found in run.predict()(batch).items() if name != "loss"}
