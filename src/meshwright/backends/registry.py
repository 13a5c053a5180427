"""The `Backend` of each kind of device."""

from meshwright.backends.cpu.backend import CpuBackend
from meshwright.backends.cuda.backend import CudaBackend
from meshwright.backends.interface import Backend

_CPU, _CUDA = CpuBackend(), CudaBackend()


def backend_of(device_type: str) -> Backend:
    """Tensors on the meta device take the CPU's."""
    return _CUDA if device_type == "cuda" else _CPU
