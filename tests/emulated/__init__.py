"""An emulated CUDA device: tensors that say `cuda:0`, live in host memory and obey CUDA's rules.

`PYTHONPATH=tests/emulated/site` switches it on for a process and all of its children. It has the
CPU's arithmetic, and runs each kernel at once. `CUDA_VISIBLE_DEVICES` hides it, or gives several.
"""

import sys


def is_on():
    """Whether this process's CUDA device is the emulated one. Ask once torch is imported."""
    return "emulated.runtime" in sys.modules
