"""`Checkpoint`: a mapping of names to arrays that reads nothing until it is asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeGuard, TypeVar, cast

from tensorkeep import frameworks, threads
from tensorkeep.errors import quoted
from tensorkeep.format import dtypes
from tensorkeep.format.dtypes import Array, DTypeLike, Shape
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.slicing import indexed, reshaped
from tensorkeep.tensor.table import Table, TensorInfo, entry_of
from tensorkeep.transform import names as naming
from tensorkeep.transform import shapes, values
from tensorkeep.transform.choice import (
    Pattern,
    Where,
    choose,
    choose_some,
    compiled,
    warn_unmatched,
)

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Array, covariant=True)
else:
    T = TypeVar("T", covariant=True)


class Delivery(NamedTuple):
    """What a Checkpoint's reads give, and with how many threads at most."""

    framework: str = "numpy"
    device: Any = None
    threads: int | None = None

    def read(self, name: str, tensor: Tensor) -> Any:
        if self == _PLAIN:
            return loading.read(tensor)
        return self.load(Table.of_tensors({name: tensor}))[name]

    def load(self, table: Table) -> dict[str, Any]:
        if self is _PLAIN:
            return loading.load(table)
        with threads.capped(self.threads):
            if self.framework == "numpy":
                return loading.load(table)
            return frameworks.named(self.framework).load(table, self.device)


_PLAIN = Delivery()


class Sliced(Generic[T]):
    """Index this to read part of a tensor."""

    def __init__(self, tensor: Tensor, name: str, delivery: Delivery) -> None:
        self._tensor = tensor
        self._name = name
        self._delivery = delivery
        self.dtype = tensor.dtype
        self.shape = tensor.shape

    def __getitem__(self, index: Any) -> T:
        part, shape = indexed(self._tensor, index, self._name)
        return cast("T", reshaped(self._delivery.read(self._name, part), part.shape, shape))


class Checkpoint(Mapping[str, T]):
    """Tensors by name, from `tensorkeep.open`.

    Each transform returns a new Checkpoint and reads no data. Patterns are regular expressions,
    matched with `re.search`; `where` is a pattern or a callable `(name, info) -> bool`.
    """

    def __init__(self, contents: Contents, delivery: Delivery = _PLAIN) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("Make a Checkpoint with tensorkeep.open(source).")
        self._contents: Contents | None = contents
        self._delivery = delivery
        self._aliases: Mapping[str, str] | None = None

    @property
    def _table(self) -> Table:
        return contents_of(self).table

    def _tensor(self, name: str) -> Tensor:
        return readable(entry_of(self._table, name).tensor)

    def _then(self, step: Callable[..., Table], *arguments: Any) -> Checkpoint[T]:
        return Checkpoint(contents_of(self).then(step, *arguments), self._delivery)

    def __getitem__(self, name: str) -> T:
        return cast("T", self._delivery.read(name, self._tensor(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    # Mapping's own versions of these would read the data.
    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._table else default

    def __repr__(self) -> str:
        if self._contents is None:
            return "<Checkpoint, closed>"
        return f"<Checkpoint of {len(self):,} tensor{'' if len(self) == 1 else 's'}>"

    def _repr_html_(self) -> str | None:
        from tensorkeep.display import notebook, outline

        if self._contents is None:
            return None
        return notebook.render(outline.outline(self.infos, self.aliases), self.metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (contents_of(self), self._delivery)

    def __enter__(self) -> Checkpoint[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop this object's references. Arrays and derived checkpoints stay valid."""
        self._contents = self._aliases = None

    @property
    def metadata(self) -> Mapping[str, str]:
        """The user's metadata, without the library's records."""
        return _ReadOnly(contents_of(self).metadata)

    @property
    def aliases(self) -> Mapping[str, str]:
        """Name -> the stored tensor whose bytes it shares."""
        if self._aliases is None:
            self._aliases = _ReadOnly(self._table.aliases())
        return self._aliases

    @property
    def infos(self) -> Mapping[str, TensorInfo]:
        """Name -> dtype, shape and size. Reads no data."""
        return _Infos(self._table)

    def sliced(self, name: str) -> Sliced[T]:
        """`ckpt.sliced(name)[2:4]` reads only that part. It takes basic indexing, or rows."""
        return Sliced(self._tensor(name), name, self._delivery)

    def raw(self, name: str) -> memoryview:
        """The tensor's bytes as a safetensors file stores them."""
        with threads.capped(self._delivery.threads):
            return loading.read_bytes(self._tensor(name)).data

    def select(
        self, *patterns: Pattern, exclude: Pattern | Iterable[Pattern] = (), where: Where = None
    ) -> Checkpoint[T]:
        """Keep the names that match any of `patterns` and `where`, and none of `exclude`."""
        excluded = (
            [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else exclude
        )
        lists = [list(map(compiled, group)) for group in (patterns, excluded)]
        contents = contents_of(self)
        for pattern in [*lists[0], *lists[1]]:
            if naming.matches_nothing(contents, pattern):
                warn_unmatched(pattern, contents.table)
        choice = choose_some(contents.table, where)
        return Checkpoint(naming.select(contents, lists[0], lists[1], choice), self._delivery)

    def rename(self, *rules: naming.Rule, strict: bool = True) -> Checkpoint[T]:
        """Apply `(pattern, re.sub template)` pairs or functions of the name, in order."""
        return Checkpoint(naming.rename_by(contents_of(self), rules, strict), self._delivery)

    def renumber(self) -> Checkpoint[T]:
        """Close the gaps in numbered modules: layers.0, layers.2 become layers.0, layers.1."""
        return Checkpoint(naming.renumber(contents_of(self)), self._delivery)

    def tie(self, name: str, target: str) -> Checkpoint[T]:
        """Add `name` as an alias of `target`."""
        return self._then(naming.tie, name, target)

    def cast(
        self,
        floats: DTypeLike | None = None,
        *,
        ints: DTypeLike | None = None,
        where: Where = None,
        overflow: Literal["error", "saturate"] = "error",
    ) -> Checkpoint[T]:
        """Convert floats, and integers. A value that does not fit raises when it is read."""
        if overflow not in ("error", "saturate"):
            raise ValueError(f"overflow must be 'error' or 'saturate', not {quoted(overflow)}.")
        if floats is None and ints is None:
            raise TypeError("cast needs a dtype for floats, for ints, or for both.")
        targets = values.cast_target(floats, "float"), values.cast_target(ints, "int")
        choice = choose_some(self._table, where)
        result = self._then(values.cast, *targets, choice, overflow == "saturate")
        values.warn_of_scales(self._table, result._table)
        return result

    def dequantize(
        self, dtype: DTypeLike = "bfloat16", *, config: Mapping[str, Any] | None = None
    ) -> Checkpoint[T]:
        """Replace each quantised weight and its scales by one plain tensor.

        `config` is the contents of config.json. By default that is read from beside the source.
        """
        from tensorkeep.quantized import schemes
        from tensorkeep.storage.beside import read_config

        target = dtypes.resolve(dtype)
        if target.family != "float" or target.bits < 16:
            raise ValueError(f"dequantize gives floats of 16 bits or more, not {target.name}.")
        if config is None:
            config = read_config(contents_of(self).file, "config.json")
        elif not isinstance(config, Mapping):
            raise TypeError(f"config is the contents of config.json, not {quoted(config)}.")
        return self._then(schemes.dequantize, schemes.quantization_of(config), target)

    def transpose(self, where: Where, axes: Iterable[int] | None = None) -> Checkpoint[T]:
        """Reorder the axes of the chosen tensors, as `np.transpose` does."""
        order = None if axes is None else tuple(axes)
        return self._then(shapes.transpose, choose(self._table, where), order)

    def map(
        self,
        fn: Callable[[Array], Any],
        *,
        where: Where = None,
        dtype: DTypeLike | None = None,
        shape: Iterable[int] | Callable[[Shape], Iterable[int]] | None = None,
        concurrent: bool = False,
    ) -> Checkpoint[T]:
        """Pass each chosen tensor through `fn`. Declare `dtype` and `shape` if it changes them.

        With `concurrent`, `fn` takes no lock, and may run on any thread beside other functions.
        """
        if not callable(fn):
            raise TypeError(f"map needs a function, not {quoted(fn)}.")
        choice = choose_some(self._table, where)
        target = None if dtype is None else dtypes.resolve(dtype)
        new_shapes = values.map_shapes(self._table, choice, shape)
        return self._then(values.map_values, fn, choice, target, new_shapes, concurrent)

    def split(
        self, name: str, into: Iterable[str] | Mapping[str, int], *, axis: int = 0
    ) -> Checkpoint[T]:
        """Replace a tensor by its parts: `into` names equal parts, or maps names to sizes."""
        parts = dict(into) if isinstance(into, Mapping) else _names(into)
        return self._then(shapes.split, name, parts, axis)

    def concat(self, names: Iterable[str], into: str, *, axis: int = 0) -> Checkpoint[T]:
        """Replace tensors by one that joins them along `axis`."""
        return self._then(shapes.concat, _names(names), into, axis)

    def adapt(self, *adapters: Callable[[Checkpoint[Any]], Checkpoint[Any]]) -> Checkpoint[T]:
        """Apply each adapter in turn. An adapter is any callable from Checkpoint to Checkpoint."""
        result: Checkpoint[T] = Checkpoint(contents_of(self), self._delivery)
        for adapter in adapters:
            result = adapter(result)
            if not isinstance(result, Checkpoint):
                raise TypeError(
                    f"The adapter {adapter!r} returned a {type(result).__name__}, not a Checkpoint."
                )
        return result


def is_checkpoint(value: object) -> TypeGuard[Checkpoint[Any]]:
    return Checkpoint in value.__class__.__mro__  # isinstance is slow to say no to an ABC


def delivery_of(source: object) -> Delivery:
    return source._delivery if is_checkpoint(source) else _PLAIN


def load_all(checkpoint: Checkpoint[Any]) -> dict[str, Any]:
    return checkpoint._delivery.load(contents_of(checkpoint).table)


def transformed(
    checkpoint: Checkpoint[T], step: Callable[..., Table], *arguments: Any
) -> Checkpoint[T]:
    return checkpoint._then(step, *arguments)


def contents_of(checkpoint: Checkpoint[Any]) -> Contents:
    contents = checkpoint._contents
    if contents is None:
        raise ValueError(
            "This Checkpoint is closed. Open it again, or use it inside its with block."
        )
    return contents


def _names(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"Pass a list of names, not the one string {quoted(names)}.")
    return list(names)


class _ReadOnly(dict[str, str]):
    """A real dict, since json and the reference take no other mapping. A change would be lost."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("A Checkpoint does not change. Pass metadata= to save, or use tie().")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Infos(Mapping[str, TensorInfo]):
    def __init__(self, table: Table) -> None:
        self._table = table

    def __getitem__(self, name: str) -> TensorInfo:
        return entry_of(self._table, name).info()

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return repr(dict(self))
