"""What a torch distributed checkpoint says of its pieces, and whether they make whole tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

from ..errors import FormatError, UnsupportedError
from ..header import index, limits
from ..header.dtypes import BY_TORCH_NAME, U8, Shape, Spec, shape_problem
from ..messages import quoted
from .pytorch.pickles import Call, Global

Box = tuple[Shape, Shape]  # its corner and its shape


def tiling_problem(shape: Shape, boxes: list[Box]) -> str | None:
    """The rest of a sentence about boxes that do not cover `shape` exactly once."""
    boxes = [box for box in boxes if 0 not in box[1]]
    if any(i + n > end for box in boxes for i, n, end in zip(*box, shape, strict=True)):
        return "reach outside it"
    present = sum([prod(size) for _, size in boxes])
    if present != prod(shape):
        missing = prod(shape) - present
        return f"leave a hole of {missing:,} values" if missing > 0 else "overlap"
    cut = [axis for axis, n in enumerate(shape) if any(size[axis] < n for _, size in boxes)]
    if len(cut) > limits.CUT_AXES:
        return f"are cut along more axes than the limit of {limits.CUT_AXES}"
    if len(cut) == 1:  # the sizes add up, so each must begin where the last one ends
        starts, sizes = zip(
            *sorted([(at[cut[0]], size[cut[0]]) for at, size in boxes]), strict=True
        )
        if starts == (0, *accumulate(sizes[:-1])):
            return None
    # A box is a signed sum of the regions beyond its corners, so in an exact cover all cancel.
    corners: Counter[Shape] = Counter()
    for sign, (at, size) in [*[(1, box) for box in boxes], (-1, ((0,) * len(shape), shape))]:
        for ends in product((0, 1), repeat=len(cut)):
            corner = tuple(
                [at[axis] + end * size[axis] for axis, end in zip(cut, ends, strict=True)]
            )
            corners[corner] += sign * (-1) ** sum(ends)
    return "overlap, and leave a hole" if boxes and any(corners.values()) else None


def saved_offsets(places: Any, name: str, axes: int, label: str) -> Shape:
    """Where a piece of a safetensors rank file begins."""
    place = places.get(name, {"saved_offsets": [0] * axes}) if isinstance(places, dict) else None
    corner = place.get("saved_offsets") if isinstance(place, dict) else None
    if shape_problem(corner, U8) or len(corner or ()) != axes:
        raise FormatError(
            f"{label} does not say where a piece of {quoted(name)} lies. Save it again."
        )
    return tuple(corner or ())


class Place(NamedTuple):
    file: str
    offset: int
    size: int


class Listed(NamedTuple):
    spec: Spec | str  # or why it cannot be read
    boxes: list[Box]


class Layout:
    """The contents of `.metadata`, or of one such file for each rank."""

    def __init__(self, steps: int) -> None:
        """`steps` is the limit of its pickles."""
        self.items: dict[str, Listed | None] = {}  # None for a value that is no tensor
        self.places: dict[tuple[str, Shape | None], Place] = {}
        self._paths: dict[str, tuple[str | int, ...]] = {}
        self._work = self._most = steps // 8  # shared nodes could make the work quadratic
        self._files: dict[str, str | None] = {}  # each name, once it has been checked

    def add(self, metadata: Any, label: str) -> None:
        try:
            fields = self._fields(metadata)
            for name, item in self._pairs(fields["state_dict_metadata"]):
                self._add_item(_text(name), item)
            for key, place in self._pairs(fields["storage_data"]):
                self._add_place(self._fields(key), self._fields(place), label)
            for name, path in self._pairs(fields.get("planner_data") or Call(None)):
                if type(path) is tuple and 0 < len(path) <= limits.TREE_DEPTH:
                    self._spend(len(path))
                    self._paths[_text(name)] = tuple(
                        [k if type(k) is int and k.bit_length() < 60 else _text(k) for k in path]
                    )
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"{label} is not the metadata of a torch distributed checkpoint, or is damaged "
                f"({type(error).__name__}: {quoted(str(error))}). Copy it again."
            ) from None

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise ValueError(f"it is past the limit of {self._most:,} values")

    def _pairs(self, node: Any) -> Iterable[tuple[Any, Any]]:
        if type(node) is not Call:
            raise TypeError("a dict is missing")
        self._spend(len(node.items) // 2)
        items = iter(node.items)
        return zip(items, items)  # noqa: B905

    def _fields(self, node: Any) -> dict[str, Any]:
        pairs = self._pairs(getattr(node, "state", None))
        return {key: value for key, value in pairs if type(key) is str and len(key) < 64}

    def _add_item(self, name: str, item: Any) -> None:
        if type(item) is Call and item.name.endswith(".BytesStorageMetadata"):
            self.items[name] = None
            return
        fields = self._fields(item)
        state = getattr(fields["properties"], "state", None)
        dtype = state[0] if type(state) is tuple else self._fields(fields["properties"])["dtype"]
        if type(dtype) is not Global or type(fields["chunks"]) is not list:
            raise TypeError("a tensor has no dtype, or no pieces")
        shape, element = (
            _shape(fields["size"]),
            BY_TORCH_NAME.get(dtype.name.removeprefix("torch.")),
        )
        chunks = [self._fields(chunk) for chunk in fields["chunks"]]
        boxes = [(_shape(chunk["offsets"]), _shape(chunk["sizes"])) for chunk in chunks]
        if any(len(part) != len(shape) for box in boxes for part in box) or shape_problem(
            shape, element or U8
        ):
            raise ValueError("a piece does not fit its tensor")
        spec: Spec | str = f"has the dtype {quoted(dtype.name)}, which cannot be read from pieces."
        if element and element.bits >= 8:
            spec = Spec(element, shape)
        known = self.items.get(name)
        if known and known.spec != spec:
            raise ValueError("two ranks disagree on a tensor")
        # Ranks that save without collectives each list what they all hold.
        self.items[name] = Listed(
            spec, list(dict.fromkeys(known.boxes + boxes)) if known else boxes
        )

    def _add_place(self, key: dict[str, Any], place: dict[str, Any], label: str) -> None:
        if place.get("transform_descriptors"):
            raise UnsupportedError(
                f"{label} says that its pieces were compressed or encrypted by an extension. Load "
                "it with torch, and save it again without one."
            )
        if (path := _text(place["relative_path"])) not in self._files:
            self._files[path] = index.inside(path)
        if (file := self._files[path]) is None:
            raise ValueError("it names a file outside its folder")
        corner = None if key.get("offset") is None else _shape(key["offset"])
        [offset], [size] = _shape((place["offset"],)), _shape((place["length"],))
        self.places[_text(key["fqn"]), corner] = Place(file, offset, size)

    def place(self, name: str, corner: Shape | None, label: str) -> Place:
        if (name, corner) not in self.places:
            raise FormatError(
                f"{label} lists a piece of {quoted(name)}, and no file for it. Save it again."
            )
        return self.places[name, corner]

    def nested(self, leaves: dict[str, Any], label: str) -> Any:
        """The state as it was given to torch, whose paths have an int for each place in a list."""
        root = _Level()
        for name, leaf in leaves.items():
            *parents, last = self._paths.get(name, (name,))
            level = root
            for key in parents:
                level = level.setdefault(key, _Level()) if type(level) is _Level else level
            if type(level) is not _Level or last in level:
                raise FormatError(
                    f"{label} gives {quoted(name)} a place that is taken. Save it again."
                )
            level[last] = leaf
        return _plain(root)


class _Level(dict[Any, Any]):
    """Made here, as opposed to a value that happens to be a dict."""


def _plain(node: Any) -> Any:
    if type(node) is not _Level:
        return node
    if node and node.keys() == set(range(len(node))):
        return [_plain(node[i]) for i in range(len(node))]
    return {key: _plain(value) for key, value in node.items()}


def _text(node: Any) -> str:
    if type(node) is not str or len(node) > limits.KEY_LENGTH:
        raise TypeError("a name is not a short string")
    return node


def _shape(node: Any) -> Shape:
    lengths = node.args[0] if type(node) is Call else node
    if type(lengths) not in (tuple, list) or len(lengths) > limits.DIMENSIONS:
        raise ValueError("a size is not a short list")
    for length in lengths:
        if type(length) is not int or not 0 <= length < 1 << 63:
            raise ValueError("a size is not made of whole numbers")
    return tuple(lengths)
