"""The warning for a run that trains in fp32 on a GPU, where bf16 would be much faster."""

import torch

from meshwright.api.specification import Specification
from meshwright.errors import warn
from meshwright.predict.hardware import BUILT_IN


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
