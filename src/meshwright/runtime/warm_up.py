"""Compiling a Program's graphs before its first step.

Inside the step, the stages of a pipeline would compile one after another, and the compiler's own
buffers would come on top of the activations. Compiled code is for one set of strides, so the
Program is walked with strides in place of tensors. A graph that later meets others is compiled
again, then.
"""

from meshwright.program import program as code
from meshwright.program.program import Program
from meshwright.runtime.inductor import Compiler, Strides


def compile_ahead(program: Program, compiler: Compiler) -> None:
    strides: dict[int, Strides] = {}
    for instruction in dict.fromkeys(step.instruction for step in program.steps):
        if isinstance(instruction, code.Compute):
            # Weights, inputs and all that arrives from other ranks are contiguous.
            given = [strides.get(slot) for slot in instruction.reads]
            strides.update(zip(instruction.writes, compiler.prepare(instruction.graph, given)))
