"""A `Family` tells the manual run how to cut one kind of model into stages and over tp."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshwright.errors import UnsupportedError
from meshwright.manual.axes import Axes
from meshwright.strategy import Strategy

Batch = Mapping[str, Tensor]


@dataclass
class ModelPart:
    """One pipeline stage, or the whole model. Its parameters have the model's own names.

    Attributes:
        index: Its place in the pipeline.
        blocks: The repeated modules. Each is recomputed, compiled and sharded by itself.
        entry, exit: Large modules before and after the blocks, each sharded by itself.
        extras: Other modules that are worth compiling.
        tied: The name of a parameter of which another stage has a copy.
    """

    module: nn.Module
    blocks: list[nn.Module]
    index: int = 0
    entry: nn.Module | None = None
    exit: nn.Module | None = None
    extras: list[nn.Module] = field(default_factory=list)
    tied: str | None = None

    @property
    def units(self) -> list[nn.Module]:
        """The modules whose weights are fetched together. The last has all that remain."""
        return [m for m in (self.entry, *self.blocks, self.exit, self.module) if m is not None]


class Family(ABC):
    """Making one refuses what cannot be done with the model, and needs no process group."""

    def __init__(self, axes: Axes, strategy: Strategy) -> None:
        self.axes, self.strategy = axes, strategy

    @abstractmethod
    def check_batch(self, batch: Batch) -> None: ...

    @abstractmethod
    def take_stages(self, model: nn.Module, stages: list[int]) -> list[ModelPart]:
        """Cut these pipeline stages out of the model, which cannot be used afterwards."""

    @abstractmethod
    def apply_tensor_parallel(self, part: ModelPart, mesh: DeviceMesh) -> None:
        """Shard the part's weights over `mesh`, in place."""

    @abstractmethod
    def prepare(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The global batch as `loss` reads it, and what the sum of all losses is divided by."""

    @abstractmethod
    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """The loss of one micro-batch, where `module` is the only stage."""

    def restored(self, name: str, whole: Tensor) -> Tensor:
        """A gathered parameter or gradient, in the order of the one-device model."""
        return whole

    def require_divisible(self, **counts: int) -> None:
        for name, count in counts.items():
            if count % self.axes.tp:
                raise UnsupportedError(
                    f"torch's tensor parallelism cannot split {name} = {count} over "
                    f"tp={self.axes.tp}. Give tp a size that divides it."
                )
