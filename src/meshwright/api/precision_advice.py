"""What a run says of its precision: that its device lacks it, or that it could be faster."""

import torch

from meshwright.api.specification import Specification
from meshwright.backends.registry import backend_of
from meshwright.errors import UnsupportedError, warn
from meshwright.ir.graph import Graph
from meshwright.predict.hardware import BUILT_IN
from meshwright.strategy import Strategy


def check_fp8(strategy: Strategy, device: torch.device) -> None:
    if strategy.precision == "fp8" and (lack := backend_of(device.type).lacks_for_fp8(device)):
        raise UnsupportedError(f'precision="fp8" needs {lack}. Give precision="bf16".')


def warn_of_experts_in_bf16(strategy: Strategy, graph: Graph | None) -> None:
    nodes = graph.nodes if graph and strategy.precision == "fp8" else ()
    if any(node.call.name == "routed_mm" for node in nodes):
        warn('with precision="fp8", the products of routed experts stay in bf16.')


def warn_of_fp32(spec: Specification, device: torch.device) -> None:
    is_fp32 = spec.strategy.precision == "fp32" and spec.real == torch.float32
    if device.type != "cuda" or not is_fp32 or torch.cuda.get_device_capability(device) < (8, 0):
        return
    name, gain = torch.cuda.get_device_name(device), "several times as fast"
    for hardware in BUILT_IN.values():
        if hardware.name.partition("-")[0] in name.lower():
            gain = f"about {hardware.tflops / hardware.fp32_tflops:.0f} times as fast"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        gain = "about twice as fast as in TF32"
    warn(
        f"this run computes in fp32. In bf16, the {name} multiplies matrices {gain}, attention "
        "has a faster kernel, and activations take half the memory. Weights and their updates "
        'stay in fp32. Give --precision bf16, or Strategy(precision="bf16").'
    )
