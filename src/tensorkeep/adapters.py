"""Adapters: for the weight layouts of PyTorch, flax, keras and burn, for LoRA and for deltas."""

from ._deltas.opening import delta
from ._models.layouts import kinds_of, layout
from ._models.lora.adapter import lora

__all__ = ["delta", "kinds_of", "layout", "lora"]

for _function in (delta, kinds_of, layout, lora):
    _function.__module__ = __name__
