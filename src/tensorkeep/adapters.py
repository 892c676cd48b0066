"""Adapters: for the weight layouts of frameworks, for LoRA, for deltas and for quantising."""

from ._deltas.opening import delta
from ._models.layouts import kinds_of, layout
from ._models.lora.adapter import lora
from ._models.quantizing.adapter import quantize

__all__ = ["delta", "kinds_of", "layout", "lora", "quantize"]

for _function in (delta, kinds_of, layout, lora, quantize):
    _function.__module__ = __name__
