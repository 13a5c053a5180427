"""The distributed tensor, which computes eagerly, one operation at a time.

Every rank runs the same Python code on tensors of global shapes, so control flow, autograd and
optimizers behave as on one device. Both `semi_auto` and `distribute(mode="dynamic")` build on it.
Start with `tensors`, for the type, and `ops.dispatch`, for what an operation does with it.
"""

from meshwright import _torch
from meshwright.dynamic import local, reshard
from meshwright.dynamic.ops import dispatch, functions, set_data
from meshwright.dynamic.tensors import Dispatcher, MeshTensor

MeshTensor.dispatcher = Dispatcher(
    functions.call, dispatch.run, local.dtensor_to_local, reshard.gathered, reshard.reshard
)
_torch.before_taking_as_data(set_data.hand_over)
