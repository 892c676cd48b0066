"""A DeepSpeed ZeRO checkpoint as the whole model, with the float32 masters of what was trained.

The masters lie in flat pieces in each rank's optimizer file, and a model file has the names:

    stages 1 and 2   a group's parameters are laid end to end, and each rank has a run of that
    stage 3          each parameter is cut into equal runs, and a rank lays its own end to end
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from ..errors import Error, FormatError, UnsupportedError
from ..header import index, limits, skeleton
from ..header.dtypes import U8, Shape, shape_problem
from ..messages import listed, quoted
from ..options import OpenOptions
from ..storage.location import Location
from ..tensor import loading
from ..tensor.base import Reindex, Tensor, readable
from ..tensor.contents import Contents, Origin
from ..tensor.derived import Tiled
from ..tensor.reshaping import reshape
from ..tensor.table import Table
from .distributed import lacking
from .rank_files import check_alike, open_all

_OPTIMIZER = re.compile(r"(?:\w+_)?zero_pp_rank_(\d{1,9})_mp_rank_00_optim_states\.pt")
_SHARED_MODEL, _RANKS_MODEL = (
    "mp_rank_00_model_states.pt",
    "zero_pp_rank_{}_mp_rank_00_model_states.pt",
)
_OTHER_PARALLELISM = re.compile(r"^layer_|expp_rank_|mp_rank_(?!00_)")


def latest_step(run: Location) -> Location | None:
    try:
        file = run.child("latest").open("copy")
    except IsADirectoryError:
        return None
    tag = file.read(0, min(file.size, 4096)).decode(errors="replace").strip()
    if not (name := index.inside(tag)):
        raise FormatError(
            f"{file.label} names no subfolder, but {quoted(tag)}. Open the step's own."
        )
    return run.child(name)


def read(folder: Location, names: list[str], options: OpenOptions) -> Contents:
    if odd := [n for n in names if n.endswith("_states.pt") and _OTHER_PARALLELISM.search(n)]:
        raise _unknown_layout(folder.label, f"{quoted(odd[0])} is from another kind of parallelism")
    found = sorted((int(m[1]), m.string) for m in map(_OPTIMIZER.fullmatch, names) if m)
    files = [name for _, name in found]
    options = replace(options, root=())
    optimizers, size = open_all(folder, files, options)
    count = max([1, *[_partition_count(part, folder.label) for part in optimizers]])
    ranks = [rank for rank, _ in found]
    if (absent := next((r for r in range(count) if r not in ranks), None)) is not None:
        raise lacking(folder.label, f"the optimizer states of rank {absent}")
    if len(ranks) > count:
        raise FormatError(f"{folder.label} holds the files of several saves: {listed(files, 6)}.")
    check_alike(list(map(_optimizer_step, optimizers)), files, folder.label)
    is_stage_3 = "fp32_flat_groups" in _state(optimizers[0], folder.label)
    files = list(map(_RANKS_MODEL.format, ranks)) if is_stage_3 else [_SHARED_MODEL]
    models, more = open_all(folder, files, options)
    check_alike([_tree(model).get("global_steps") for model in models], files, folder.label)
    contents = _joined(*optimizers, *models, count, size + more, folder.label)
    contents.file = folder.child(files[0])
    return contents


def _unknown_layout(label: str, why: str) -> Error:
    return UnsupportedError(
        f"{label} is a DeepSpeed checkpoint with a layout that cannot be read: {why}. Convert it "
        "with DeepSpeed's own tools."
    )


def _tree(file: Contents) -> dict[Any, Any]:
    root = file.nesting.skeleton() if file.nesting else None
    return root if type(root) is dict else {}


def _state(file: Contents, label: str) -> dict[Any, Any]:
    state = _tree(file).get("optimizer_state_dict")
    if type(state) is not dict:
        raise _unknown_layout(label, "a rank's file has no optimizer_state_dict")
    return state


def _partition_count(file: Contents, label: str) -> int:
    counts = _state(file, label).get("partition_count")
    counts = counts if type(counts) is list else [counts]
    if set(map(type, counts)) != {int} or len(set(counts)) > 1:
        raise _unknown_layout(label, f"its groups have the partition counts {quoted(counts)}")
    return int(counts[0])


def _optimizer_step(file: Contents) -> Any:
    """The highest count of steps in a rank's state, if its optimizer keeps one."""
    steps = []
    for path, node in skeleton.walk(_tree(file).get("optimizer_state_dict")):
        if f".{path}".endswith(".step"):
            tensor = file.table[node.name].tensor if isinstance(node, skeleton.Slot) else None
            steps.append(loading.read(tensor).item() if tensor and tensor.spec.size == 1 else node)
    return max([step for step in steps if type(step) in (int, float)], default=None)


def _joined(*arguments: Any) -> Contents:
    *files, count, size, label = arguments
    try:
        tensors = _Zero(files[:count], files[count:], label).tensors()
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _unknown_layout(label, f"{type(error).__name__}: {quoted(str(error))}") from None
    distinct = {tensor.key(): tensor.spec.nbytes for tensor in tensors.values()}
    limits.check_expansion(sum(distinct.values()), size, label)
    origin = Origin(_joined, (count, size, label), files)
    return Contents(Table.of_tensors(tensors), {"format": "pt"}, origin).reading(*files)


class _Zero:
    def __init__(self, optimizers: list[Contents], models: list[Contents], label: str) -> None:
        self._optimizers, self._models, self._label = optimizers, models, label
        self._states = [_state(file, label) for file in optimizers]
        self._model = _tree(models[0])

    def tensors(self) -> dict[str, Tensor]:
        if autoep := [key for key, value in self._model.items() if "autoep" in str(key) and value]:
            raise _unknown_layout(self._label, f"it has {quoted(autoep[0])}")
        is_stage_3 = "fp32_flat_groups" in self._states[0]
        found = dict(self._stage_3() if is_stage_3 else self._stages_1_and_2())
        # Buffers, and what was frozen. At stage 3, a parameter there is empty and unreadable.
        stored = {
            name: self._models[0].table[slot.name].tensor
            for name, slot in (self._model["module"] or {}).items()
            if isinstance(slot, skeleton.Slot)
        }
        tensors = stored | found
        for alias, name in dict(self._model.get("shared_params") or {}).items():
            if name in tensors and alias not in found:
                tensors[alias] = tensors[name]
        if set(map(type, tensors)) - {str}:
            raise TypeError("a name is not text")
        return tensors

    def _flat(self, files: list[Contents], slots: list[Any]) -> Tensor:
        parts = [readable(f.table[slot.name].tensor) for f, slot in zip(files, slots, strict=True)]
        return _end_to_end([reshape(part, (part.spec.size,)) for part in parts])

    def _stages_1_and_2(self) -> Iterator[tuple[str, Tensor]]:
        groups = [state["single_partition_of_fp32_groups"] for state in self._states]
        paddings = self._states[0].get("param_alignment_paddings")
        for number, (shapes, *slots) in enumerate(zip(self._shapes(), *groups, strict=True)):
            flat, start = self._flat(self._optimizers, slots), 0
            for i, (name, shape) in enumerate(shapes.items()):
                yield name, reshape(self._run(flat, start, prod(shape)), shape)
                start += prod(shape) + (_checked([paddings[number][i]])[0] if paddings else 0)
            # DeepSpeed pads a group to a multiple of twice the number of ranks.
            self._check_used(flat.spec.size - start, 2 * len(groups))

    def _stage_3(self) -> Iterator[tuple[str, Tensor]]:
        flats, start = [], 0
        for file, state in zip(self._optimizers, self._states, strict=True):
            slots = state["fp32_flat_groups"]
            flats.append(self._flat([file] * len(slots), slots))
        for name, shape in [pair for shapes in self._shapes() for pair in shapes.items()]:
            each = -(-prod(shape) // len(flats))
            joined = _end_to_end([self._run(flat, start, each) for flat in flats])
            yield name, reshape(self._run(joined, 0, prod(shape)), shape)
            start += each
        for flat in flats:
            self._check_used(flat.spec.size - start, 1)
        for name, shape in (self._model.get("frozen_param_shapes") or {}).items():
            slots = [_tree(model)["frozen_param_fragments"][name] for model in self._models]
            joined = self._flat(self._models, slots)
            yield name, reshape(self._run(joined, 0, prod(_checked(shape))), tuple(shape))

    def _shapes(self) -> list[dict[str, Shape]]:
        groups = self._model["param_shapes"]
        return [{name: _checked(shape) for name, shape in group.items()} for group in groups]

    def _run(self, flat: Tensor, start: int, length: int) -> Tensor:
        if start + length > flat.spec.size:
            raise self._misfit()
        return flat.reindex(Reindex.box([range(start, start + length)]))

    def _check_used(self, spare: int, unit: int) -> None:
        if spare >= unit:
            raise self._misfit()

    def _misfit(self) -> Error:
        return FormatError(
            f"In {self._label}, the ranks' flat pieces do not add up to the model's parameters. "
            "The files come from different runs, or have a layout that cannot be read."
        )


def _checked(shape: Any) -> Shape:
    if problem := shape_problem(shape, U8):
        raise ValueError(f"a parameter {problem}")
    return tuple(shape)


def _end_to_end(parts: list[Tensor]) -> Tensor:
    if len({part.spec.element for part in parts}) > 1:
        raise ValueError("the pieces differ in dtype")
    return Tiled.joining(parts, 0)
