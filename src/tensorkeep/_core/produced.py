"""Tensors that a caller's code makes: `Lazy`, the results of `map`, and `__array__`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import frameworks
from .concurrency import IN_ORDER, USER_CODE
from .errors import add_note, public
from .header import dtypes
from .header.dtypes import Array, DTypeLike, Spec, checked_shape
from .messages import not_a_name, quoted
from .tensor import loading, user_code
from .tensor.base import Reindex, Tensor
from .tensor.derived import FEW_NODES
from .tensor.stored import InMemory
from .tensor.user_code import FunctionResult, Start


@public
class Lazy:
    """A tensor that your function makes when it is saved or loaded.

    Parameters
    ----------
    dtype : dtype
        The dtype that `produce` will give.
    shape : int or tuple of int
        The shape that it will give.
    produce : callable
        Takes no argument. Returns the array, or an iterable of blocks of its rows. It may reuse one
        buffer for the blocks.
    concurrent : bool
        Let `produce` run on any thread, at the same time as other functions. A function that waits
        for threads of its own, which read other `Lazy` or mapped tensors, needs this.

    Raises
    ------
    ValueError
        When the tensor is read, if the result has another dtype or shape. An error that `produce`
        raises keeps its type, and gets a note that names the tensor.

    Notes
    -----
    One save or load calls `produce` once, however many names or parts use the result, so it may be
    random. There are three exceptions. Checksums to a stream that cannot seek take two passes. A
    function that yields blocks is never held whole, so it runs once for each tensor that is made
    from it, such as each part of a `split`. An executor's workers in other processes run it for
    each shard that needs it.

    Without `concurrent`, functions run in file order, in the calling thread, and one at a time in
    the whole process. Another may run while one is paused at a `yield`. One that has waited 30 s
    for its turn warns.

    Examples
    --------
    >>> def blocks():
    ...     for i in range(3):
    ...         yield np.full((2, 4), i, "float32")
    >>> data = tk.dumps({"table": tk.Lazy("float32", (6, 4), blocks)})
    >>> tk.loads(data)["table"][:, 0].tolist()
    [0.0, 0.0, 1.0, 1.0, 2.0, 2.0]
    """

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Iterable[int] | int,
        produce: Callable[[], Any],
        *,
        concurrent: bool = False,
    ) -> None:
        if not callable(produce):
            raise TypeError(f"produce must be a function, not a {type(produce).__name__}.")
        found = dtypes.resolve(dtype)
        self.dtype = found.numpy
        self.shape = checked_shape(shape, found)
        self.produce = produce
        self.concurrent = concurrent

    def __repr__(self) -> str:
        return f"Lazy({self.dtype.name}, {self.shape})"


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def as_item(value: Any, name: str, later: bool = True) -> Array | Tensor:
    """A plain numpy array where `value` is one, else a tensor. `later` puts off its `__array__`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Lazy):
        spec = Spec(dtypes.resolve(value.dtype), value.shape)
        return Produced(_LazyRows(value, spec, name, value.concurrent))
    if framework := frameworks.owner_of(value):
        return framework.download(value, name)
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(
            f"Tensor {quoted(name)} has a mask, which would be lost. Pass its filled()."
        )
    if not is_array(value):
        raise TypeError(
            f"The value at {quoted(name)} is a {type(value).__name__}, not an array. Convert it "
            "with np.asarray, or use tk.save_tree for nested state and plain values."
        )
    if later and not hasattr(type(value), "__array_interface__"):
        dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
        element = dtypes.find(dtype) if isinstance(dtype, np.dtype) else None
        if element and not dtypes.shape_problem(shape, element):
            return Produced(_ArrayLike(value, Spec(element, tuple(shape or ())), name, False))
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The value at {quoted(name)} gives no numpy array: {error}") from error
    is_converted = array.dtype == np.float64 and _declares_integers(value)
    if is_converted and (np.abs(array) >= 2**53).any():
        raise TypeError(
            f"The value at {quoted(name)} holds integers, which become floats in a numpy array "
            "and are too large to stay exact. Save each column by itself, with no missing value."
        )
    return array


def _declares_integers(value: Any) -> bool:
    """Whether a table or a column, as of pandas, polars or arrow, says that it holds integers."""
    column = getattr(value, "dtype", getattr(value, "type", None))
    kinds = getattr(value, "dtypes", ()) if column is None else [column]
    return any("int" in str(kind).lower() for kind in kinds)


def as_tensor(value: Any, name: str, later: bool = True) -> Tensor:
    item = as_item(value, name, later)
    return item if isinstance(item, Tensor) else InMemory(item, name)


def as_items(names: list[Any], values: list[Any], convert: Callable[[Any, str], Any]) -> list[Any]:
    """`convert` of each value, once for each object, so that a tie stays one."""
    done: dict[int, Any] = {}
    for name, value in zip(names, values, strict=True):
        if not isinstance(name, str):
            raise not_a_name(name)
        if id(value) not in done:
            done[id(value)] = convert(value, name)
    return [done[id(value)] for value in values]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """A caller's exception keeps its type, and gains a note that names the tensor."""
    try:
        yield
    except Exception as error:
        add_note(error, f"This was raised while tensor {quoted(name)} was being made.")
        raise


class Producer:
    """Base class of the ways to get a tensor's rows from a caller's object, the `maker`."""

    holds_inputs = True  # whether `read` gives an input's values as they are

    def __init__(self, maker: Any, spec: Spec, name: str, concurrent: bool) -> None:
        self.maker = maker
        self.spec = spec
        self.name = name
        self.concurrent = concurrent

    def identity(self) -> Hashable:
        """An ID of the result. One object under several names is one tensor."""
        return id(self.maker), str(self.spec)

    def read(self, tensor: Tensor) -> Array:
        """What `blocks` gets for an input."""
        return loading.read_briefly(tensor)

    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        raise NotImplementedError


class _LazyRows(Producer):
    def _values(self) -> Iterator[Any]:
        with naming(self.name):
            result = self.maker.produce()
            yield from [result] if is_array(result) or not isinstance(result, Iterable) else result

    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        spec = self.spec
        rows, wanted = 0, spec.shape[0] if spec.shape else 1
        for value in self._values():
            part = as_tensor(value, self.name, later=False)
            rows += part.shape[0] if part.shape else 1
            alike = part.spec.element is spec.element and len(part.shape) == len(spec.shape)
            if not alike or part.shape[1:] != spec.shape[1:] or rows > wanted:
                raise self._mismatch(f"{part.spec}, which brings it to {rows:,} rows")
            yield part
            del part, value  # before the next one is made
        if rows != wanted:
            raise self._mismatch(f"only {rows:,} rows")

    def _mismatch(self, got: str) -> ValueError:
        return ValueError(
            f"Lazy tensor {quoted(self.name)} is declared as {self.spec}, but produce() gave {got}."
        )


class _ArrayLike(Producer):
    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        with naming(self.name):
            result = as_tensor(self.maker, self.name, later=False)
        if result.spec != self.spec:
            raise ValueError(
                f"The value at {quoted(self.name)} says that it is {self.spec}, and gave "
                f"{result.spec}. Convert it with np.asarray first."
            )
        yield result


class MapFunction(Producer):
    def identity(self) -> Hashable:
        return id(self)  # the function may be random, so two calls of `map` never make a tie

    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        with naming(self.name):
            value = self.maker(arrays.pop())
        result = as_tensor(value, self.name, later=False)
        if result.spec != self.spec:
            raise ValueError(
                f"The function given to map returned {result.spec} for tensor {quoted(self.name)}, "
                f"where {self.spec} was expected. Declare a change with dtype= and shape=."
            )
        yield result


class Produced(FunctionResult):
    """A region of what a `Producer` makes from whole `inputs`. It is read within a session."""

    def __init__(
        self, producer: Producer, inputs: tuple[Tensor, ...] = (), region: Reindex | None = None
    ) -> None:
        self.region = region or Reindex.of(producer.spec.shape)
        self._derive(Spec(producer.spec.element, self.region.shape), inputs)
        self._producer = producer
        self.inputs = inputs
        self.needs |= USER_CODE | (0 if producer.concurrent else IN_ORDER)
        self.waits_as = None if producer.concurrent else producer.name

    def identity(self) -> Hashable:
        return self._producer.identity()

    def whole_rows(self) -> int:
        return self._producer.spec.shape[0] if self._producer.spec.shape else 1

    def reindex(self, how: Reindex) -> Tensor:
        return Produced(self._producer, self.inputs, self.region.then(how))

    def start(self) -> Start:
        producer, arrays = self._producer, []
        for tensor in self.inputs:
            if tensor.nodes <= FEW_NODES or not producer.holds_inputs:
                arrays.append(producer.read(tensor))
            else:  # a long chain of functions must not recurse
                with user_code.session([tensor]):
                    arrays.append((yield tensor, np.empty(tensor.shape, tensor.dtype)))
            if arrays[-1].flags.writeable and not arrays[-1].flags.owndata:
                # Or a function that works in place would change its own source.
                arrays[-1] = arrays[-1].copy()
        return self._blocks(arrays)

    def _blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        yield from self._producer.blocks(arrays)
        for tensor in self.inputs:
            tensor.release()
