"""The validated configs of DiT and LargeDiT. Their keys are PaddleMIX's."""

import difflib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

from meshwright.errors import InputError
from meshwright.limits import check_limit

FORMAT, VERSION = "meshwright-dit", 1
_WITHOUT_EFFECT = ("out_channels",)
_LIMITS = {"num_layers": "layers", "num_attention_heads": "heads", "sample_size": "pixels"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True, kw_only=True)
class DiTConfig:
    """The defaults are DiT-XL/2.

    Attributes:
        sample_size: The side of a latent, or of an image in pixel space.
        class_dropout_prob: How often training replaces a label by the null label, `num_classes`.
            With 0 the model has no null label, and cannot be guided.
        learn_sigma: Predict a variance beside the noise.
    """

    architecture: ClassVar[str] = "DiT"
    _ignored: ClassVar[tuple[str, ...]] = _WITHOUT_EFFECT

    sample_size: int = 32
    patch_size: int = 2
    in_channels: int = 4
    num_layers: int = 28
    num_attention_heads: int = 16
    attention_head_dim: int = 72
    mlp_ratio: float = 4.0
    num_classes: int = 1000
    class_dropout_prob: float = 0.1
    learn_sigma: bool = True

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def condition_width(self) -> int:
        return self.width

    @property
    def ffn_width(self) -> int:
        return int(self.width * self.mlp_ratio)

    @property
    def grid(self) -> int:
        """Patches along one side."""
        return self.sample_size // self.patch_size

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return (self.in_channels, self.sample_size, self.sample_size)

    @property
    def out_channels(self) -> int:
        return self.in_channels * (2 if self.learn_sigma else 1)

    @property
    def has_null_label(self) -> bool:
        return self.class_dropout_prob > 0

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        """Numbers and booleans may be given as text, as a command line gives them."""
        known = [field.name for field in fields(cls)]
        for key in keys:
            if key in known or key in cls._ignored:
                continue
            if key in (*asdict(LargeDiTConfig()), *LargeDiTConfig._ignored):
                raise InputError(
                    f"{key} is a key of LargeDiT alone, and this model is a DiT. Leave it out, "
                    'or give a LargeDiT: by name, or in a file whose name starts with "LargeDiT".'
                )
            (near,) = difflib.get_close_matches(str(key), known, 1, 0)
            raise InputError(f'{cls.architecture} has no key "{key}". The nearest is "{near}".')
        return cls(**{key: value for key, value in keys.items() if key in known})

    def changed(self, overrides: Mapping[str, Any]) -> Self:
        return self.from_keys({**asdict(self), **overrides})

    def to_json(self) -> str:
        """Every key, so that the file does not depend on defaults. `source.parse` reads it."""
        header = {"format": FORMAT, "version": VERSION, "architecture": self.architecture}
        return json.dumps({**header, **asdict(self)}, indent=2) + "\n"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _read(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
            check_limit(field.name, value, _LIMITS.get(field.name, "width"))
        if self.sample_size % self.patch_size:
            size = self.sample_size
            fitting = ", ".join(str(n) for n in range(1, min(size, 64) + 1) if size % n == 0)
            raise InputError(
                f"patch_size is {self.patch_size}, which does not divide sample_size, {size}. "
                f"Give one of {fitting}."
            )
        if self.ffn_width < 1:
            raise InputError(f"mlp_ratio is {self.mlp_ratio}, which leaves the MLP no width.")
        self._check_heads()

    def _check_heads(self) -> None:
        if self.width % 4:
            raise InputError(
                f"num_attention_heads x attention_head_dim is {self.width}, and the position "
                "table has four equal parts. Make it a multiple of 4."
            )


@dataclass(frozen=True, kw_only=True)
class LargeDiTConfig(DiTConfig):
    """A DiT with Llama's blocks.

    Attributes:
        n_kv_heads: Each serves consecutive query heads. The default is one for each.
        multiple_of: The feed-forward width is rounded up to a multiple of this.
        qk_norm: Normalise queries and keys, over all heads together.
    """

    architecture: ClassVar[str] = "LargeDiT"
    _ignored: ClassVar[tuple[str, ...]] = (*_WITHOUT_EFFECT, "use_fused_rms_norm")

    num_layers: int = 32
    attention_head_dim: int = 96
    n_kv_heads: int | None = None
    multiple_of: int = 256
    ffn_dim_multiplier: float | None = None
    norm_eps: float = 1e-5
    qk_norm: bool = True

    @property
    def condition_width(self) -> int:
        return min(self.width, 1024)

    @property
    def ffn_width(self) -> int:
        width = int(2 * super().ffn_width // 3 * (self.ffn_dim_multiplier or 1))
        return -(-width // self.multiple_of) * self.multiple_of

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.num_attention_heads

    def _check_heads(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise InputError(
                f"n_kv_heads is {self.kv_heads}. Give a divisor of num_attention_heads, "
                f"{self.num_attention_heads}."
            )
        if self.attention_head_dim % 2:
            raise InputError(
                f"attention_head_dim is {self.attention_head_dim}, and rotary positions turn "
                "pairs. Give an even number."
            )


def _read(key: str, value: Any, kind: Any) -> Any:
    text = str(value).strip().lower()
    if kind is bool:
        if text not in _FLAGS:
            raise InputError(f"{key} is {value!r}. Give true or false.")
        return _FLAGS[text]
    if isinstance(None, kind) and text in ("none", "null"):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    whole = isinstance(1, kind)
    if whole:
        fits, wanted = number >= 1 and number.is_integer(), "a whole number from 1"
    elif key == "class_dropout_prob":
        fits, wanted = 0 <= number <= 1, "a number from 0 to 1"
    else:
        fits, wanted = 0 < number < math.inf, "a number above 0"
    if not fits:
        raise InputError(f"{key} is {value!r}. Give {wanted}.")
    return int(number) if whole else number
