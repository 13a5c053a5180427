"""How a Plan divides the matrix work, and how much of it a step really does."""

from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.ir.flops import multiply_adds


def busiest_share(plan):
    """The most multiply-adds on one rank, divided by those of one device."""

    def work(shape_of):
        total = 0
        for op in plan.operations:
            shapes = list(map(shape_of, (*op.inputs, *op.outputs), op.shapes))
            total += multiply_adds(op.op.split(".")[1], shapes, shapes[len(op.inputs)])
        return total

    on_ranks = (work(lambda at, shape, r=r: at.local_shape(shape, r)) for r in plan.mesh.ranks)
    return max(on_ranks) / work(lambda at, shape: shape)


class WorkMeter(TorchDispatchMode):
    """Counts the multiply-adds of the matrix products that run."""

    multiply_adds = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().partition(".")[0] in ("aten::mm", "aten::addmm_"):
            self.multiply_adds += args[-2].numel() * args[-1].shape[1]
        elif func.name() == "meshwright::onednn_linear":
            self.multiply_adds += args[0].numel() * len(args[1])
        return func(*args, **(kwargs or {}))
