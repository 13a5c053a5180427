"""Makes the model that a run trains out of a plain one: with an adapter, frozen parts, a reference.

The model on the meta device and the whole model are made by the same steps, and start equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import call

import torch
from torch import Tensor, nn

from meshwright.api.state.initialization import DerivedWeights, StartingWeights
from meshwright.errors import InputError
from meshwright.introspection.tensor_swap import tensor_slots
from meshwright.layout import pieces
from meshwright.layout.placement import Region
from meshwright.models import lora, patterns
from meshwright.models.adapter_folder import Adapter
from meshwright.models.causal_lm import load_model, meta_model
from meshwright.models.reference import WithReference, frozen_copy, policy_of
from meshwright.models.source import ModelSource
from meshwright.runtime.store import Source


@dataclass(frozen=True)
class Tuning:
    """What is trained of the model `source`.

    Attributes:
        new_adapter: One to add to a source that has none.
        frozen: Patterns for the parameters that are not trained.
        frozen_type: What those are kept in, if not fp32.
        seed: Of the values of a fresh adapter.
    """

    source: ModelSource
    new_adapter: lora.NewAdapter | None = None
    frozen: Sequence[str] = ()
    frozen_type: torch.dtype | None = None
    has_reference: bool = False
    seed: int = 0

    @cached_property
    def adapter(self) -> Adapter | None:
        if self.new_adapter is None:
            return self.source.adapter
        return self.new_adapter.for_model(meta_model(self.source), self.frozen)

    def meta_model(self) -> nn.Module:
        return self._derived(meta_model(self.source))

    def whole_model(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        return self._derived(load_model(self.source, dtype))

    def starting_weights(self) -> StartingWeights:
        """What fills `meta_model`."""
        if self.adapter is None and not self.has_reference:
            return self.source.weights
        model, origins = self.meta_model(), dict[str, str | Source]()
        values, latest = self._adapter_values(policy_of(model)), lru_cache(1)(call)
        slots = tensor_slots(meta_model(self.source))
        first = {slot.path: name for name, places in slots.items() for slot in places}

        def part(make: Callable[[], Tensor], region: Region) -> Tensor:
            return pieces.take(latest(make), region)

        for name in tensor_slots(model):
            own = name.partition(".")[2] if self.has_reference else name
            if own in values:
                origins[name] = partial(part, values[own])
            elif origin := first.get(own) or first.get(lora.plain_name(own)):
                origins[name] = origin
        return DerivedWeights(partial(meta_model, self.source), self.source.weights, origins)

    def from_starting_files(self) -> list[str]:
        """The parameters that start as the source's weights.

        Those that its own code freezes are left out, so that a plain run's checkpoints are whole.
        """
        if not self.source.has_weights:
            return []
        trainable = [n for n, p in meta_model(self.source).named_parameters() if p.requires_grad]
        if not isinstance(start := self.starting_weights(), DerivedWeights):
            return trainable
        known = set(trainable)
        return [name for name, origin in start.origins.items() if origin in known]

    def _adapter_values(self, policy: nn.Module) -> dict[str, Callable[[], Tensor]]:
        return lora.adapter_values(policy, self.adapter.file, self.seed) if self.adapter else {}

    def _derived(self, model: nn.Module) -> nn.Module:
        reference, exact = None, set[nn.Parameter]()
        self._check_patterns(model)
        if self.new_adapter is not None and self.has_reference:
            reference = frozen_copy(model.requires_grad_(False))
        if self.adapter is not None:
            lora.add_adapter(model, self.adapter)
            state = model.state_dict(keep_vars=True)
            exact = {state[name] for name in lora.file_keys(model).values()}
            for name, make in (
                () if model.device.type == "meta" else self._adapter_values(model).items()
            ):
                state[name].detach().copy_(make())
        for name, weight in model.named_parameters(remove_duplicate=False):
            if patterns.matches_any(lora.plain_name(name), self.frozen):
                weight.requires_grad_(False)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("freeze leaves no parameter to train. Freeze fewer modules.")
        if self.has_reference:
            model = WithReference(model, reference or frozen_copy(model))
        for weight in model.parameters() if self.frozen_type and self._freezes else ():
            if not weight.requires_grad and weight.is_floating_point() and weight not in exact:
                weight.data = weight.data.to(self.frozen_type)
        return model

    @property
    def _freezes(self) -> bool:
        return bool(self.adapter or self.frozen or self.has_reference)

    def _check_patterns(self, plain: nn.Module) -> None:
        names = [name for name, _ in plain.named_parameters(remove_duplicate=False)]
        for pattern in self.frozen:
            if not any(patterns.is_inside(name, pattern) for name in names):
                raise patterns.unmatched("freeze", pattern, names, "parameter")
