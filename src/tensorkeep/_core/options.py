"""`OpenOptions`: what a caller asked of `open`. Readers get it, and a Checkpoint keeps it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from .concurrency import checked_cap
from .messages import listed, quoted
from .storage.source import Mode

FormatName = Literal["safetensors", "pytorch", "numpy"]
FrameworkName = Literal["numpy", "torch", "jax", "cupy"]
Root = str | int | Sequence[str | int] | None

_CHOICES = {
    "mode": get_args(Mode),
    "format": get_args(FormatName),
    "framework": get_args(FrameworkName),
}


class SourceKeywords(TypedDict, total=False):
    """For type checkers: the keyword arguments of `open` that a template leaves to say."""

    mode: Mode | None
    format: FormatName | None
    root: Root
    repair: bool
    verify: bool | None
    storage_options: Mapping[str, Any] | None
    stem: str | None
    variant: str | None
    threads: int | None


class OpenKeywords(SourceKeywords, total=False):
    framework: FrameworkName | None
    device: Any


@dataclass(slots=True)
class OpenOptions:
    """`open` says what the first ten mean. None is a default, which `check` fills in."""

    mode: Any = None
    format: FormatName | None = None
    root: Any = ()
    repair: bool = False
    verify: bool | None = None  # None checks too, but lets `repair` pass damaged records
    stem: str | None = None
    variant: str | None = None
    framework: Any = None
    device: Any = None
    threads: int | None = None
    allows_delta: bool = False
    streams: Literal["hold", "spool", "once"] | None = None  # see reader/streams.py; None refuses
    checks_names: bool = False  # whether a file must be what its name says
    views_foreign: bool = False  # whether a load may give views of a PyTorch or numpy file
    wants_own_memory: bool = False  # whether reads of a caller's arrays must give copies

    @property
    def strict(self) -> bool:
        return not self.repair

    def check(self, inherited: OpenOptions) -> None:
        """Raise for a wrong option, and fill in the rest. `inherited` is a source Checkpoint's."""
        if self.mode is not None or self.format is not None or self.framework is not None:
            for name, choices in _CHOICES.items():
                if (value := getattr(self, name)) is not None and value not in choices:
                    raise ValueError(
                        f"{name} must be one of {listed(choices)}, not {quoted(value)}."
                    )
        self.views_foreign = self.mode is not None or inherited.views_foreign
        self.wants_own_memory = self.mode not in (None, "view")
        self.framework = self.framework or inherited.framework
        if self.device is None and self.framework == inherited.framework:
            self.device = inherited.device
        if self.framework != "numpy":
            from . import frameworks

            frameworks.named(self.framework).device(self.device)
        elif self.device is not None and str(self.device) != "cpu":
            raise ValueError(f"numpy has no device {quoted(self.device)}. Pass framework= too.")
        if not self.wants_own_memory:  # torch has no read-only tensors
            self.mode = "writable" if self.framework == "torch" else "view"
        self.threads = inherited.threads if self.threads is None else checked_cap(self.threads)
        if self.root is None:
            self.root = ()
        else:
            self.root = tuple(self.root) if isinstance(self.root, (tuple, list)) else (self.root,)
