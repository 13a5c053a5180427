"""Switches the emulated CUDA device on, in each process that has this folder on its PYTHONPATH."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from emulated import loader

loader.attach_when_torch_is_imported()
