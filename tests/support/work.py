"""How a Plan divides the matrix work."""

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
