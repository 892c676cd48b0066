"""Converts names and axis orders between the layouts of PyTorch, flax, keras and burn."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from .._core.checkpoint import Checkpoint, transformed
from .._core.messages import advice, listed, quoted
from .._core.tensor.base import Reindex, Tensor
from .._core.tensor.table import Entries, Entry, Table
from .._core.transform.choice import compiled

if TYPE_CHECKING:
    pass


class _Form(NamedTuple):
    """How one framework holds one kind of module."""

    # The weight first. For a norm, then its bias, running mean and running variance.
    names: tuple[str, ...]
    # PyTorch's axes in this framework's order: 0, 1, and "s" for all the spatial ones.
    axes: str = "01s"
    flipped: bool = False  # whether the spatial axes run backwards


LayoutName = Literal["pytorch", "flax", "keras", "burn"]
_FRAMEWORKS = get_args(LayoutName)
_WEIGHT, _KERNEL = ("weight",), ("kernel",)
_TABLE = {
    "linear": (_Form(_WEIGHT), _Form(_KERNEL, "10"), _Form(_KERNEL, "10"), _Form(_WEIGHT, "10")),
    "embedding": (_Form(_WEIGHT), _Form(("embedding",)), _Form(("embeddings",)), _Form(_WEIGHT)),
    "conv": (_Form(_WEIGHT), _Form(_KERNEL, "s10"), _Form(_KERNEL, "s10"), _Form(_WEIGHT)),
    "conv_transpose": (
        _Form(_WEIGHT),
        _Form(_KERNEL, "s01", True),
        _Form(_KERNEL, "s10"),
        _Form(_WEIGHT),
    ),
    "norm": (
        _Form(("weight", "bias", "running_mean", "running_var")),
        _Form(("scale", "bias", "mean", "var")),
        _Form(("gamma", "beta", "moving_mean", "moving_variance")),
        _Form(("gamma", "beta", "running_mean", "running_var")),
    ),
}
_KINDS = (*_TABLE, "keep")
_CLASSES = {
    "linear": "Linear",
    "embedding": "Embedding(Bag)?",
    "conv": "Conv[123]d",
    "conv_transpose": "ConvTranspose[123]d",
    "norm": "_NormBase|.*(Batch|Layer|Group|RMS)Norm(.d)?",
    "keep": "PReLU",
}
_Rules = list[tuple[re.Pattern[str], str]]


def layout(
    source: LayoutName, target: LayoutName, kinds: Mapping[Any, str] | None = None
) -> Callable[[Checkpoint[Any]], Checkpoint[Any]]:
    """Make an adapter from one framework's names and axis orders to another's.

    docs/converting.md has the table of what each kind of module becomes. Tensors that are no
    module's weight, such as `pos_embed`, pass unchanged. `num_batches_tracked` is dropped on the
    way out of PyTorch.

    Parameters
    ----------
    source, target : {"pytorch", "flax", "keras", "burn"}
        The layouts to convert between.
    kinds : dict, optional
        Maps a pattern on a module's path, which is a name without its last part, to "linear",
        "embedding", "conv", "conv_transpose", "norm" or "keep". The first match counts. A module
        with a 1-D weight and no rule is a "norm".

    Returns
    -------
    callable
        An adapter for `Checkpoint.adapt`.

    Raises
    ------
    ValueError
        When it is applied, if no rule covers a weight of two or more dimensions. A shape cannot
        tell a linear layer from an embedding. The message lists them all.

    Examples
    --------
    >>> to_flax = tk.adapters.layout("pytorch", "flax", {"fc": "linear"})
    >>> tk.open({"fc.weight": np.ones((2, 3))}).adapt(to_flax).infos["fc.kernel"].shape
    (3, 2)
    """
    for framework in (source, target):
        if framework not in _FRAMEWORKS:
            raise ValueError(
                f"The framework must be one of {listed(_FRAMEWORKS)}, not {quoted(framework)}."
            )
    for kind in (kinds or {}).values():
        if kind not in _KINDS:
            raise ValueError(f"The kind must be one of {listed(_KINDS)}, not {quoted(kind)}.")
    rules = [(compiled(pattern), kind) for pattern, kind in (kinds or {}).items()]
    return partial(_apply, _FRAMEWORKS.index(source), _FRAMEWORKS.index(target), rules)


def kinds_of(torch_module: Any) -> dict[str, str]:
    """Work out the `kinds` of `layout` from a live torch module.

    It goes by the names of the submodules' classes and their bases, and leaves out what it does not
    know, such as attention and recurrent layers.

    Parameters
    ----------
    torch_module : torch.nn.Module
        The model.

    Returns
    -------
    dict
        A pattern for each submodule, and its kind.

    Raises
    ------
    AttributeError
        If it is not a torch module.

    Examples
    --------
    >>> import torch
    >>> tk.adapters.kinds_of(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)))
    {'^0$': 'linear', '^1$': 'norm'}
    """
    kinds = {}
    for path, module in torch_module.named_modules(remove_duplicate=False):
        classes = [base.__name__ for base in type(module).__mro__]
        found = [
            kind
            for name in classes
            for kind, pattern in _CLASSES.items()
            if re.fullmatch(pattern, name)
        ]
        if found:
            kinds[f"^{re.escape(path)}$"] = found[0]
    return kinds


def _apply(source: int, target: int, rules: _Rules, checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    return transformed(checkpoint, _convert, source, target, rules)


def _convert(entries: Table, source: int, target: int, rules: _Rules) -> Table:
    if source == target:
        return entries
    kinds = _module_kinds(entries, _TABLE["norm"][source], rules)
    changes: dict[str, list[tuple[str, Entry]]] = {}
    uncovered = []
    for name, entry in entries.items():
        module, dot, leaf = name.rpartition(".")
        kind = kinds[module]
        if kind in _TABLE and leaf in _TABLE[kind][source].names:
            old, new = _TABLE[kind][source], _TABLE[kind][target]
            if kind != "norm":
                entry = entry.holding(_rearranged(entry.tensor, old, new, kind, name))
            changes[name] = [(module + dot + new.names[old.names.index(leaf)], entry)]
        elif kind != "keep":
            if leaf == "num_batches_tracked" and _FRAMEWORKS[source] == "pytorch":
                changes[name] = []
            elif len(entry.tensor.shape) > 1 and re.search("weight|kernel|^embeddings?$", leaf):
                uncovered.append(name)
    if uncovered:
        raise ValueError(
            "A shape cannot tell a linear layer from an embedding, and no rule in "
            f"{advice('kinds=', '--kind')} covers these weights: "
            f"{advice(listed(uncovered, len(uncovered)), listed(uncovered))}. Give each one's "
            f"module a kind: {listed(_KINDS)}."
        )
    return entries.replace(changes)


def _module_kinds(entries: Entries, norm: _Form, rules: _Rules) -> dict[str, str | None]:
    kinds: dict[str, str | None] = {}
    for name, entry in entries.items():
        module, _, leaf = name.rpartition(".")
        if module not in kinds:
            kinds[module] = next((kind for pattern, kind in rules if pattern.search(module)), None)
        if (
            kinds[module] is None
            and len(entry.tensor.shape) == 1
            and leaf in norm.names
            and leaf != "bias"
        ):
            kinds[module] = "norm"
    return kinds


def _rearranged(tensor: Tensor, old: _Form, new: _Form, kind: str, name: str) -> Tensor:
    rank = len(tensor.shape)
    if rank < 3 if kind.startswith("conv") else rank != 2:
        raise ValueError(
            f"Tensor {quoted(name)} has the shape {tensor.shape}, which a {kind} weight cannot "
            "have. Correct its kind."
        )
    before, after = (
        [axis for mark in form.axes for axis in (range(2, rank) if mark == "s" else [int(mark)])]
        for form in (old, new)
    )
    flips = {
        before.index(axis): slice(None, None, -1)
        for axis in range(2, rank)
        if old.flipped != new.flipped
    }
    if before == after and not flips:
        return tensor
    return tensor.reindex(Reindex.of(tensor.shape, flips, tuple(map(before.index, after))))
