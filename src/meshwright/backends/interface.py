"""`Backend`: all that the rest of meshwright needs to know of a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Sequences(NamedTuple):
    """One call of attention with variable lengths. Its tensors are on the device.

    Attributes:
        queries: Which tokens the sequences are made of. None is all of them, in their order.
        query_edges: Where each sequence begins among those, and where the last one ends.
        is_causal: The last query sees up to the last key, and each earlier one a key less.
        window: A query sees only so many of those keys, the last ones.
    """

    queries: Tensor | None
    query_edges: Tensor
    most_queries: int
    keys: Tensor | None
    key_edges: Tensor
    most_keys: int
    is_causal: bool
    window: int | None


class Backend(ABC):
    """Get one from `backend_of`. It holds no state.

    Attributes:
        process_group: The back end of torch.distributed.
        is_asynchronous: The host queues kernels and collectives, and does not wait for them.
        is_deterministic: Replicas that compute the same gradient get the same bits.
        row_alignment: Attention kernels want each row to start at a multiple of so many elements.
        fill_elements: How many elements of a weight are initialised or loaded at a time, or
            updated with a state that is offloaded.
        masked_rows: The fewest queries in a tile of masked attention that keep its kernel busy.
        chunk_rows: How many rows of logits exist at a time. Each chunk reads the head's weight and
            adds to its gradient, so fewer rows would be bound by memory.
        tile_rows: The fewest of those that the loss takes at a time, for a cache. None is all.
        cached_elements: How many several elementwise passes should take at a time. None is all.
        dispatch_parts: In how many parts rows travel to their experts, so that one part is
            computed while the next is under way.
    """

    process_group: ClassVar[str]
    is_asynchronous: ClassVar[bool]
    is_deterministic: ClassVar[bool]
    row_alignment: ClassVar[int]
    fill_elements: ClassVar[int]
    masked_rows: ClassVar[int]
    chunk_rows: ClassVar[int]
    tile_rows: ClassVar[int | None] = None
    cached_elements: ClassVar[int | None] = None
    dispatch_parts: ClassVar[int] = 1
    inductor_options: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        """As `ir.attention.forward`, with the mask as a bias that is added to the scores."""

    @abstractmethod
    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        """As `ir.attention.backward`, with the same bias."""

    def takes_varlen(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether the next two methods have a kernel for the tokens of these tensors."""
        return False

    def varlen_attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        """Takes q, k and v as `(tokens, heads, width)`, their `Sequences`, and the scale."""
        raise NotImplementedError

    def varlen_attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the gradient before q, k and v, and the forward pass's results after them."""
        raise NotImplementedError

    @abstractmethod
    def add_rows(self, total: Tensor, positions: Tensor, rows: Tensor) -> None:
        """`total[positions] += rows`, by a kernel that sums in a fixed order."""

    @abstractmethod
    def scaled_mm(self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        """As `ir.fp8.scaled_mm`, for contiguous matrices of any size."""

    def lacks_for_fp8(self, device: torch.device) -> str:
        """What `scaled_mm` needs, and this device does not have."""
        return ""

    def has_grouped_kernel(self, groups: int, *operands: Tensor) -> bool:
        """Whether torch's `grouped_mm` takes these in one launch, with no wait of the host."""
        return False

    @abstractmethod
    def make_repeatable(self) -> None:
        """From now on, this process's kernels give the same bits for the same operands."""

    def matmul_kernel(self, dtype: torch.dtype) -> str:
        """The name, in `backends.matmul`, of the fastest kernel here for a run of that type."""
        return "aten"

    def lacks_for_compiling(self) -> str:
        """What Inductor needs for this kind of device alone, and this host does not have."""
        return ""

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What launches the kernels of `work` again, and its results, which only that fills."""
        raise NotImplementedError

    def generators(self, device: torch.device) -> list[torch.Generator]:
        """Those that torch's own random operations draw from."""
        return [torch.default_generator]

    def stream_of_this_thread(self, device: torch.device) -> Callable[[], None]:
        """What makes a new thread queue its work where this one does."""
        return lambda: None
