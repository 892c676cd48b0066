"""One tensor of a base model, after one part of an adapter has been applied to it."""

from __future__ import annotations

from math import prod

import numpy as np

from ..._core.messages import listed, quoted
from ..._core.quantized import signs
from ..._core.tensor.base import Reindex, Tensor, readable
from ..._core.tensor.derived import Tiled
from ..._core.tensor.reshaping import reshape
from ..._core.tensor.rounding import cast
from ..._core.tensor.stored import InMemory
from ..conversion import part, stacked, unstacked
from .merging import merged
from .parts import Replacement, Update

_UNGATHERED = "DeepSpeed ZeRO-3 leaves it so unless the weights are gathered: save it again."
_ONE = InMemory(np.ones((1, 1), np.float32), "")


def is_square(weight: Tensor, update: Update) -> bool:
    """Whether the factors fit the weight both ways round, so that its shape cannot say which."""
    down, up = update.parts["down"].shape, update.parts["up"].shape
    rank = 3 if len(down) == 2 and len(weight.shape) == 3 else 2
    is_matrix = len(weight.shape) == rank and weight.shape[-1] == weight.shape[-2]
    return is_matrix and not update.is_embedding and up[:1] == (prod(down[1:]),)


def fits_experts(weight: Tensor, update: Update) -> bool:
    """Whether the factors could be those of a parameter, perhaps of several experts."""
    down, up = update.parts["down"].shape, update.parts["up"].shape
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    return (
        len(weight.shape) in (2, 3)
        and len(down) == len(up) == 2
        and sorted(weight.shape[-2:]) == sorted([down[1], up[0]])
        and down[0] == up[1]
        and bool(experts)
        and not down[0] % experts
    )


def with_experts(
    weight: Tensor, name: str, update: Update, scale: float, inputs_first: bool
) -> Tensor:
    """A fused [experts, ., .] parameter. Each expert has rows of `down`, and columns of `up`."""
    if not fits_experts(weight, update):
        raise misfit(name, weight, update)
    down, up, count = update.parts["down"], update.parts["up"], weight.shape[0]
    rank, results = down.shape[0] // count, []
    for expert, matrix in enumerate(unstacked(weight)):
        factors = {
            "down": part(down, 0, expert * rank, (expert + 1) * rank),
            "up": up.reindex(Reindex.of(up.shape, {1: slice(expert, None, count)})),
        }
        one = Update(update.module, name, 0, parts=factors)
        results.append(with_factors(matrix, name, one, scale, inputs_first))
    return stacked(results)


def with_factors(
    weight: Tensor, name: str, update: Update, scale: float, inputs_first: bool
) -> Tensor:
    """`inputs_first` counts only if the weight is square."""
    weight, down, up = readable(weight), update.parts["down"], update.parts["up"]
    magnitude = update.parts.get("magnitude")
    if weight.spec.element.family != "float" or weight.spec.element.bits <= 8:
        raise ValueError(
            f"Tensor {quoted(name)} is {weight.spec}, which is quantised. {signs.way_out()}"
        )
    if not (down.spec.size and up.spec.size):
        raise ValueError(f"The adapter's factors for {quoted(name)} are empty. {_UNGATHERED}")
    if (
        len(weight.shape) > 2
        and min(len(up.shape), len(down.shape)) > 2
        and up.shape[1] < down.shape[0]
    ):
        raise ValueError(
            f"Tensor {quoted(name)} is a grouped convolution, and its adapter mixes the groups' "
            "inputs. No such weight can do that, so it cannot be merged, by peft either. Keep the "
            "adapter apart."
        )
    if min(len(part.shape) for part in (weight, down, up)) < 2 or not weight.spec.size:
        raise misfit(name, weight, update)
    rank, outputs, inputs = down.shape[0], up.shape[0], prod(down.shape[1:])
    fits = weight.shape[0] == outputs and (
        weight.shape[1:] == down.shape[1:]
        or (weight.shape[1] == down.shape[1] == inputs == prod(weight.shape[1:]))
    )
    turned = weight.shape == (inputs, outputs)
    if fits and turned:
        turned = update.is_embedding or inputs_first
    fits = turned or (fits and not update.is_embedding)
    if (
        not fits
        or not up.shape[1] == rank == prod(up.shape[1:])
        or (magnitude and magnitude.spec.size != outputs)
    ):
        raise misfit(name, weight, update)
    up, magnitude = reshape(up, (outputs, rank)), magnitude and reshape(magnitude, (outputs,))
    if not turned:
        return merged(weight, up, reshape(down, (rank, *weight.shape[1:])), scale, name, magnitude)
    left, right = (
        t.reindex(Reindex.of(t.shape, axes=(1, 0))) for t in (reshape(down, (rank, inputs)), up)
    )
    return merged(weight, left, right, scale, name, magnitude, axis=1)


def with_bias(bias: Tensor, name: str, update: Update, scale: float) -> Tensor:
    """It is merged as a weight of one column, whose other factor is 1."""
    gain = update.parts["bias"]
    if bias.shape != gain.shape or len(bias.shape) != 1:
        raise misfit(name, bias, update)
    columns = [reshape(tensor, (*bias.shape, 1)) for tensor in (bias, gain)]
    return reshape(merged(columns[0], columns[1], _ONE, scale, name), bias.shape)


def misfit(name: str, weight: Tensor, update: Update) -> ValueError:
    parts = listed(f"{role}: {tensor.spec}" for role, tensor in update.parts.items())
    return ValueError(
        f"Tensor {quoted(name)} is {weight.spec}, which the adapter's factors do not fit: {parts}. "
        "Check that the adapter was trained on this model."
    )


def replaced(old: Tensor | None, name: str, new: Replacement, may_resize: bool) -> Tensor:
    """`new` in the dtype of `old`. With `may_resize`, its number of rows may differ."""
    tensor, shape = new.tensor, new.tensor.shape
    if old is None:
        fits = bool(tensor.spec.size)
    elif new.rows is not None:
        is_inside = bool(old.shape) and all(0 <= row < old.shape[0] for row in new.rows)
        fits = is_inside and shape == (len(set(new.rows)), *old.shape[1:])
    else:
        is_alike = len(shape) == len(old.shape) and shape[1:] == old.shape[1:]
        fits = shape == old.shape or (may_resize and is_alike and bool(tensor.spec.size))
    if not fits:
        why = (
            "Check that the adapter was trained on this model." if tensor.spec.size else _UNGATHERED
        )
        there = "" if old is None else f", and {quoted(name)} is {old.spec}"
        rows = "" if new.rows is None else f" for the rows {listed(new.rows, 5)}"
        raise ValueError(f"The adapter's {quoted(new.name)} is {tensor.spec}{rows}{there}. {why}")
    if old is not None and old.spec.element.family == tensor.spec.element.family:
        tensor = cast(tensor, old.spec.element, name)
    if old is None or new.rows is None:
        return tensor
    parts, done = [], 0
    for row, position in sorted((row, position) for position, row in enumerate(new.rows)):
        parts += [part(old, 0, done, row), part(tensor, 0, position, position + 1)]
        done = row + 1
    return Tiled.joining([*parts, part(old, 0, done, old.shape[0])], 0)


def with_columns(tensor: Tensor, count: int) -> Tensor:
    """A matrix cut to `count` columns, or padded to them with zeros."""
    zeros = np.zeros((tensor.shape[0], max(0, count - tensor.shape[1])), tensor.dtype)
    return Tiled.joining([part(tensor, 1, 0, count), InMemory(zeros, "")], 1)
