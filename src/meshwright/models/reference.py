"""A model beside a frozen copy of itself, for losses that compare the two."""

import copy
from typing import Self

from torch import nn

POLICY = "policy"


class WithReference(nn.Module):
    """`policy` is trained. `reference` is the model that it started as, and never has dropout."""

    def __init__(self, policy: nn.Module, reference: nn.Module) -> None:
        super().__init__()
        self.policy, self.reference = policy, reference.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.reference.eval()
        return self


def frozen_copy(model: nn.Module) -> nn.Module:
    """It shares the parameters that are frozen already, and has copies of all other tensors."""
    shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, shared).requires_grad_(False)


def policy_of(model: nn.Module) -> nn.Module:
    """The model that is trained, saved and exported."""
    return model.policy if isinstance(model, WithReference) else model
