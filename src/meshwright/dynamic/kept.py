"""Parameters that a model keeps outside its modules, in a list or a closure."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class KeptParameters(TorchFunctionMode):
    """Such a reference is to this rank's shard. Operations get the distributed tensor instead."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = {name: self._replaced(item) for name, item in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **options)

    def _replaced(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._replaced, item))
        return self._replacements.get(id(item), item)
