"""Walking nested batches and outputs: mappings, sequences and dataclasses of tensors."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(tree: Any, convert: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same nesting, with `convert(path, leaf)` for each leaf. Paths read like "images.0"."""

    def child(key: object, item: Any) -> Any:
        return map_leaves(item, convert, f"{path}.{key}" if path else str(key))

    if isinstance(tree, Leaf):
        return convert(path, tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = [field.name for field in dataclasses.fields(tree) if field.init]
        return dataclasses.replace(tree, **{f: child(f, getattr(tree, f)) for f in fields})
    if isinstance(tree, UserDict):  # such as a tokenizer's output, whose items are attributes too
        twin = copy.copy(tree)
        twin.data = {key: child(key, item) for key, item in tree.data.items()}
        return twin
    if isinstance(tree, Mapping):
        return {key: child(key, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [child(index, item) for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return convert(path, tree)


class Leaf:
    """The base of our own stand-ins for tensors, which `map_leaves` does not look into."""


@dataclasses.dataclass(frozen=True)
class Named(Leaf):
    """Stands for the tensor of that name."""

    name: str


def filled(tree: Any, tensors: Mapping[str, Any]) -> Any:
    return map_leaves(tree, lambda _, leaf: tensors[leaf.name] if isinstance(leaf, Named) else leaf)
