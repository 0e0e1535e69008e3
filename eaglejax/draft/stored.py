"""What a head's tensors say about it, whichever way its trainer spelt their names."""

from fnmatch import fnmatchcase
from itertools import count

from eaglejax.models.tensors import Tensors

# Each maps our prefixes to a checkpoint's. The last is that of speculators' EAGLE-1 and HASS.
_SPELLINGS = (
    {"layers.0.": "layers.0."},
    {"layers.0.": "midlayer."},
    {
        "layers.0.": "transformer.",
        "fc.": "fusion_fc.",
        "embedding_norm.": "embedding_layernorm.",
        "norm.": "pre_lm_head_layernorm.",
    },
)


class StoredHead:
    """Its methods take our names. With no tensors at all, it leaves everything to the config."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._prefixes = max(_SPELLINGS, key=lambda prefixes: self._count(prefixes["layers.0."]))

    def __bool__(self) -> bool:
        return bool(self.tensors)

    def spell(self, name: str) -> str:
        """The checkpoint's name for one of ours."""
        for ours, theirs in self._prefixes.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    def has(self, pattern: str) -> bool:
        return any(fnmatchcase(name, self.spell(pattern)) for name in self.tensors)

    def decides(self, pattern: str, stated: bool) -> bool:
        """Whether the head has such tensors, whatever its config states."""
        return self.has(pattern) if self else stated

    def size(self, name: str, axis: int) -> int | None:
        tensor = self.tensors.get(self.spell(name))
        return tensor.shape[axis] if tensor and tensor.shape else None

    def layer_count(self) -> int:
        """One tensor alone makes no layer: it is better named as a stray."""
        return next(i for i in count(1) if self._count(f"layers.{i}.") < 2)

    def _count(self, prefix: str) -> int:
        return sum(name.startswith(prefix) for name in self.tensors)
