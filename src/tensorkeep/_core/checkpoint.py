"""`Checkpoint`: a mapping of names to arrays that reads nothing until it is asked."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeGuard, TypeVar, cast

from .concurrency import capped
from .errors import public
from .header import dtypes
from .header.dtypes import Array, DTypeLike, Shape
from .messages import quoted
from .options import OpenOptions
from .tensor import loading
from .tensor.base import Tensor, readable
from .tensor.contents import Contents
from .tensor.table import Pattern, Rule, Table, TensorInfo, Where, entry_of
from .tensor.transfer import Progress, reporting

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Array, covariant=True)
else:
    T = TypeVar("T", covariant=True)


_PLAIN = OpenOptions("view", framework="numpy")


def _read(name: str, tensor: Tensor, options: OpenOptions) -> Any:
    if options.framework == "numpy" and options.threads is None:
        return loading.read(tensor)
    return load_table(Table.of_tensors({name: tensor}), options)[name]


def load_table(
    table: Table, options: OpenOptions, progress: Progress | None = None
) -> dict[str, Any]:
    if progress is not None:
        with reporting(progress, lambda: table.without(table.aliases()).nbytes):
            return load_table(table, options)
    if options.framework == "numpy" and options.threads is None:
        return loading.load(table)
    with capped(options.threads):
        if options.framework == "numpy":
            return loading.load(table)
        from . import frameworks

        return frameworks.named(options.framework).load(table, options.device)


@public
class Sliced(Generic[T]):
    """A tensor that reads only the part that is indexed. `Checkpoint.sliced` returns one.

    It takes numpy's basic indexing, or an array of rows, of any shape, on the first axis. It also
    reads small gaps, where that costs less than skipping them. Its `len` is the number of rows.

    Attributes
    ----------
    dtype : numpy.dtype
        The whole tensor's dtype.
    shape : tuple of int
        The whole tensor's shape.
    ndim : int
        The number of its axes.
    """

    def __init__(self, tensor: Tensor, name: str, options: OpenOptions) -> None:
        self._tensor = tensor
        self._name = name
        self._options = options
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.ndim = len(tensor.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"Tensor {quoted(self._name)} is a scalar, which has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> T:
        from .tensor.slicing import indexed, reshaped

        part, shape = indexed(self._tensor, index, self._name)
        return cast("T", reshaped(_read(self._name, part, self._options), part.shape, shape))


@public
class Checkpoint(Mapping[str, T]):
    """A mapping from names to lazily read tensors. `open` returns one.

    It is thread-safe, and a context manager. Its set of names never changes: each transform returns
    a new Checkpoint. Values can change only if you edit them, which "writable" mode and torch
    tensors allow; later reads of that Checkpoint then show the edit, and the file stays as it is.

    A file's stored names come first, in file order, and then its aliases. `in`, `len`, `repr` and
    `infos` read no data, and `==` compares identity. F4 and F6 tensors are read as copies, with one
    byte for each value.

    Notes
    -----
    Transforms are lazy: tensors are read when the result is loaded or saved. Only `dequantize` and
    a LoRA read anything at once, namely the small tensors that describe a weight. Patterns are
    regular expressions, matched with `re.search`. The plain values of a saved tree stay with its
    tensors.

    A Checkpoint of files pickles as their paths, sizes and times, and its transforms, for another
    process that runs the same release. Unpickling raises `Error` if a file has changed. `map` and
    `Lazy` pickle if their function does. One that reads a file object, or whose "writable" views
    were edited, refuses to pickle. `storage_options` travel in the pickle, credentials included.

    Examples
    --------
    >>> ckpt = tk.open({"fc.weight": np.ones((2, 3), "float32")})
    >>> half = ckpt.rename(("^fc", "head")).cast("float16")
    >>> list(half), half["head.weight"].dtype.name
    (['head.weight'], 'float16')
    """

    def __init__(self, contents: Contents, options: OpenOptions = _PLAIN) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("Make a Checkpoint with tensorkeep.open(source).")
        self._contents: Contents | None = contents
        self._options = options
        self._aliases: Mapping[str, str] | None = None

    @property
    def _table(self) -> Table:
        return contents_of(self).table

    def _tensor(self, name: str) -> Tensor:
        return readable(entry_of(self._table, name).tensor)

    def _then(self, step: Callable[..., Table], *arguments: Any) -> Checkpoint[T]:
        return Checkpoint(contents_of(self).then(step, *arguments), self._options)

    def __getitem__(self, name: str) -> T:
        return cast("T", _read(name, self._tensor(name), self._options))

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
        """The tensor `name`, or `default` if there is none."""
        return self[name] if name in self._table else default

    def __repr__(self) -> str:
        if self._contents is None:
            return "<Checkpoint, closed>"
        return f"<Checkpoint of {len(self):,} tensor{'' if len(self) == 1 else 's'}>"

    def _repr_html_(self) -> str | None:
        from .display import notebook, outline

        if self._contents is None:
            return None
        return notebook.render(outline.outline(self.infos, self.aliases), self.metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (contents_of(self), self._options)

    def __enter__(self) -> Checkpoint[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop this object's references to its files. Arrays and derived checkpoints stay valid."""
        self._contents = self._aliases = None

    @property
    def metadata(self) -> Mapping[str, str]:
        """The user's metadata, as a read-only dict. The library's own records are not in it."""
        return _ReadOnly(contents_of(self).metadata)

    @property
    def aliases(self) -> Mapping[str, str]:
        """A read-only dict from each alias to the stored tensor whose bytes it shares."""
        if self._aliases is None:
            self._aliases = _ReadOnly(self._table.aliases())
        return self._aliases

    @property
    def infos(self) -> Mapping[str, TensorInfo]:
        """A mapping from each name to its `TensorInfo`. It reads no data."""
        return _Infos(self._table)

    def sliced(self, name: str) -> Sliced[T]:
        """Get an object that reads part of a tensor when it is indexed.

        Parameters
        ----------
        name : str
            The tensor's name.

        Returns
        -------
        Sliced
            It takes numpy's basic indexing, or a list of rows.

        Raises
        ------
        KeyError
            If there is no such tensor.

        Examples
        --------
        >>> ckpt = tk.open(tk.dumps({"w": np.arange(6).reshape(3, 2)}))
        >>> ckpt.sliced("w")[1:, 0].tolist(), ckpt.sliced("w")[[2, 0]].tolist()
        ([2, 4], [[4, 5], [0, 1]])
        """
        return Sliced(self._tensor(name), name, self._options)

    def raw(self, name: str) -> memoryview:
        """Get a tensor's bytes as a safetensors file stores them.

        Parameters
        ----------
        name : str
            The tensor's name.

        Returns
        -------
        memoryview
            Little-endian bytes in C order, with F4 and F6 packed.

        Raises
        ------
        KeyError
            If there is no such tensor.

        Examples
        --------
        >>> list(tk.open({"w": np.array([1, 2], "int16")}).raw("w"))
        [1, 0, 2, 0]
        """
        with capped(self._options.threads):
            return loading.read_bytes(self._tensor(name)).data

    def select(
        self,
        *patterns: Pattern,
        exclude: Pattern | Iterable[Pattern] = (),
        where: Where = None,
        strict: bool = True,
    ) -> Checkpoint[T]:
        """Keep some tensors and leave out the others.

        Patterns also pick among a tree's plain values, by their dotted names.

        Parameters
        ----------
        *patterns : str
            Keep the names that match any of these. With none, keep all.
        exclude : str or list of str
            Leave out the names that match any of these.
        where : str or callable, optional
            A further condition: a pattern, or a function `(name, info) -> bool`. A function runs at
            once, and sees only tensors.
        strict : bool
            Whether a pattern that matches nothing is an error. Of several exclusions, one must
            match.

        Raises
        ------
        ValueError
            If a pattern is not a regular expression, or with `strict` matches nothing.

        Examples
        --------
        >>> ckpt = tk.open({name: np.ones(1) for name in ["a.weight", "a.bias", "b.weight"]})
        >>> list(ckpt.select("^a", exclude="bias"))
        ['a.weight']
        """
        from .transform import names as naming
        from .transform.choice import choose, compiled

        excluded = (
            [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else exclude
        )
        lists = [list(map(compiled, group)) for group in (patterns, excluded)]
        contents = contents_of(self)
        choice = choose(contents.table, where, strict=False)
        if strict:
            for pattern in lists[0]:
                naming.require_match(contents, [pattern])
            naming.require_match(contents, lists[1])
            naming.require_match(contents, [choice] if isinstance(choice, re.Pattern) else [])
        return Checkpoint(naming.select(contents, lists[0], lists[1], choice), self._options)

    def rename(self, *rules: Rule, strict: bool = True) -> Checkpoint[T]:
        r"""Rename tensors.

        Parameters
        ----------
        *rules : (pattern, replacement) or callable
            Applied in order. A pair works as in `re.sub`, and also renames a tree's plain values. A
            function maps an old name to a new one, and sees only tensors.
        strict : bool
            Whether a pattern that matches nothing is an error.

        Raises
        ------
        ValueError
            If two tensors would get one name, a replacement writes `$1` for a group, or with
            `strict` a pattern matches nothing.

        Examples
        --------
        >>> list(tk.open({"layers.0.w": np.ones(1)}).rename((r"layers\.(\d+)", r"block\1")))
        ['block0.w']
        """
        from .transform import names as naming

        return Checkpoint(naming.rename_by(contents_of(self), rules, strict), self._options)

    def renumber(self, pattern: Pattern | None = None, *, strict: bool = True) -> Checkpoint[T]:
        r"""Close the gaps in numbered modules, so that each list counts from 0.

        Parameters
        ----------
        pattern : str, optional
            Renumber only the numbers that this pattern's one group captures. By default, after a
            `select` has dropped whole entries of some lists, only those lists are renumbered.
            Otherwise every list is, even an `nn.Sequential`, whose gaps stand for layers with no
            weights.
        strict : bool
            Whether a pattern that captures no number is an error.

        Raises
        ------
        ValueError
            If the pattern has no single group, or with `strict` captures no number; or if two
            tensors would get one name, or a plain value would be left with no module.

        Examples
        --------
        >>> ckpt = tk.open({name: np.ones(1) for name in ["layers.0.w", "layers.2.w", "mlp.2.w"]})
        >>> list(ckpt.renumber(r"layers\.(\d+)"))
        ['layers.0.w', 'layers.1.w', 'mlp.2.w']
        """
        from .transform import numbering
        from .transform.choice import compiled

        regex = None if pattern is None else compiled(pattern)
        if regex and regex.groups != 1:
            raise ValueError(
                f"The pattern {quoted(regex.pattern)} needs exactly one group, around the number."
            )
        return Checkpoint(numbering.renumber(contents_of(self), regex, strict), self._options)

    def tie(self, name: str, target: str) -> Checkpoint[T]:
        """Add a second name for a tensor. A save stores it once.

        Parameters
        ----------
        name : str
            The new name.
        target : str
            The name of a tensor that is there.

        Raises
        ------
        KeyError
            If `target` is not there.
        ValueError
            If `name` is taken.

        Examples
        --------
        >>> tk.open({"embed": np.ones(2)}).tie("head", "embed").aliases
        {'head': 'embed'}
        """
        from .transform import names as naming

        return self._then(naming.tie, name, target)

    def cast(
        self,
        floats: DTypeLike | None = None,
        *,
        ints: DTypeLike | None = None,
        where: Where = None,
        overflow: Literal["error", "saturate"] = "error",
        strict: bool = True,
    ) -> Checkpoint[T]:
        """Convert floats to another float type, and integers to another integer type.

        Values are rounded once, to nearest even. Bool and complex tensors stay as they are, and so
        do floats of 8 bits or fewer, packed weights and their scales, unless `where` picks them. A
        cast to 8 bits or fewer warns, since it rounds and does not quantise.

        Parameters
        ----------
        floats : dtype, optional
            A dtype, its name, its safetensors code, or "bf16", "fp16", "fp32" or "fp64".
        ints : dtype, optional
            The same, for integers.
        where : str or callable, optional
            Which tensors to change: a pattern, or a function `(name, info) -> bool`, which runs at
            once. By default, all.
        overflow : {"error", "saturate"}
            What happens to a value that does not fit after rounding, or to an infinity that the new
            type lacks. "saturate" clamps it. F8_E8M0 has no zero and no sign, so values up to 0 do
            not fit in it.
        strict : bool
            Whether a pattern that matches nothing is an error.

        Raises
        ------
        ValueError
            When the tensor is read, if a value does not fit. A NaN that the new type lacks raises
            even with "saturate". At once, if `where` matches nothing, or picks a quantised weight's
            packed values, or scales that would be rounded.

        Examples
        --------
        >>> ckpt = tk.open({"w": np.array([0.5, 1e6], "float32")})
        >>> ckpt.cast("float16", overflow="saturate")["w"].tolist()
        [0.5, 65504.0]
        """
        from .transform import values
        from .transform.choice import choose

        if overflow not in ("error", "saturate"):
            raise ValueError(f"overflow must be 'error' or 'saturate', not {quoted(overflow)}.")
        if floats is None and ints is None:
            raise TypeError("cast needs a dtype for floats, for ints, or for both.")
        targets = values.cast_target(floats, "float"), values.cast_target(ints, "int")
        choice = choose(self._table, where, strict)
        result = self._then(values.cast, *targets, choice, overflow == "saturate")
        values.warn_of_quantization(self._table, result._table, targets[0])
        return result

    def dequantize(
        self, dtype: DTypeLike = "bfloat16", *, config: Mapping[str, Any] | None = None
    ) -> Checkpoint[T]:
        """Replace each quantised weight, with its scales and zero points, by one plain tensor.

        It knows FP8, compressed-tensors, MXFP4, NVFP4, GPTQ, AWQ, bitsandbytes' 4 bits and MLX;
        docs/converting.md has the details. A checkpoint that is not quantised passes unchanged. The
        config, and small tensors that describe a weight, are read at once.

        Parameters
        ----------
        dtype : dtype
            The float type of the results, of 16 bits or more.
        config : dict, optional
            The contents of config.json. By default that file is read from beside the source,
            unless `adapters.quantize` has left its config in the metadata.

        Raises
        ------
        UnsupportedError
            If the scheme is not known, or there are quantised weights and no config.
        FormatError
            If the tensors do not fit the config.

        Examples
        --------
        >>> codes = np.ones((2, 2)).astype("float8_e4m3fn")
        >>> ckpt = tk.open({"w": codes, "w_scale": np.array(0.25, "float32")})
        >>> ckpt.dequantize("float32", config={"quant_method": "fp8"})["w"].tolist()
        [[0.25, 0.25], [0.25, 0.25]]
        """
        from .quantized import dequantize

        target = dtypes.resolve(dtype)
        if target.family != "float" or target.bits < 16:
            raise ValueError(f"dequantize gives floats of 16 bits or more, not {target.name}.")
        if config is None:
            contents = contents_of(self)
            found = dequantize.carried(contents) or dequantize.quantization_beside(contents.file)
        elif isinstance(config, Mapping):
            found = dequantize.quantization_of(config)
        else:
            raise TypeError(f"config is the contents of config.json, not {quoted(config)}.")
        return Checkpoint(dequantize.dequantized(contents_of(self), found, target), self._options)

    def transpose(
        self, where: Where, axes: Iterable[int] | None = None, *, strict: bool = True
    ) -> Checkpoint[T]:
        """Reorder the axes of some tensors, as `np.transpose` does.

        Parameters
        ----------
        where : str, callable or None
            Which tensors: a pattern, a function `(name, info) -> bool`, or None for all.
        axes : sequence of int, optional
            The new order. By default the axes are reversed.
        strict : bool
            Whether a pattern that matches nothing is an error.

        Raises
        ------
        ValueError
            If the pattern matches nothing, or `axes` does not fit a tensor.

        Examples
        --------
        >>> tk.open({"w": np.ones((2, 3))}).transpose("w").infos["w"].shape
        (3, 2)
        """
        from .transform import shapes
        from .transform.choice import choose

        order = None if axes is None else tuple(axes)
        return self._then(shapes.transpose, choose(self._table, where, strict), order)

    def map(
        self,
        fn: Callable[[Array], Any],
        *,
        where: Where = None,
        dtype: DTypeLike | None = None,
        shape: Iterable[int] | Callable[[Shape], Iterable[int]] | None = None,
        concurrent: bool = False,
        strict: bool = True,
    ) -> Checkpoint[T]:
        """Pass each tensor, whole, through a function of yours.

        One save or load calls `fn` once for each tensor, however many names or parts use the
        result. The calls run in file order, one at a time, under the same rules as for `Lazy`.

        `fn` gets the tensor's own dtype, and numpy sums bfloat16 in bfloat16: a mean over thousands
        of rows can be 97% wrong. Convert first: `x.astype("float32").mean(0).astype(x.dtype)`.

        Parameters
        ----------
        fn : callable
            Takes a numpy array, which may be read-only, and returns an array.
        where : str or callable, optional
            Which tensors to change: a pattern, or a function `(name, info) -> bool`, which runs at
            once. By default, all.
        dtype : dtype, optional
            The result's dtype, if `fn` changes it.
        shape : tuple or callable, optional
            The result's shape, or a function of the old shape, if `fn` changes it.
        concurrent : bool
            Let `fn` run on any thread, at the same time as other functions.
        strict : bool
            Whether a pattern that matches nothing is an error.

        Raises
        ------
        ValueError
            When the tensor is read, if `fn` returns another dtype or shape than was declared.

        Examples
        --------
        >>> tk.open({"w": np.array([1.0, 4.0])}).map(np.sqrt)["w"].tolist()
        [1.0, 2.0]
        """
        from .transform import values
        from .transform.choice import choose

        if not callable(fn):
            raise TypeError(f"map needs a function, not {quoted(fn)}.")
        choice = choose(self._table, where, strict)
        target = None if dtype is None else dtypes.resolve(dtype)
        new_shapes = values.map_shapes(self._table, choice, shape)
        return self._then(values.map_values, fn, choice, target, new_shapes, concurrent)

    def split(
        self, name: str, into: Iterable[str] | Mapping[str, int], *, axis: int = 0
    ) -> Checkpoint[T]:
        """Replace one tensor by its parts along an axis.

        Parameters
        ----------
        name : str
            The tensor to cut.
        into : list of str, or dict
            The names of equal parts, or a dict from each name to its length.
        axis : int
            The axis to cut along.

        Raises
        ------
        KeyError
            If there is no such tensor.
        ValueError
            If the lengths do not add up, or a new name is taken.

        Examples
        --------
        >>> parts = tk.open({"qkv": np.arange(4)}).split("qkv", {"q": 2, "k": 1, "v": 1})
        >>> parts["q"].tolist(), parts["v"].tolist()
        ([0, 1], [3])
        """
        from .transform import shapes

        parts = dict(into) if isinstance(into, Mapping) else _names(into)
        return self._then(shapes.split, name, parts, axis)

    def partition(
        self, rank: int, world: int, axes: Mapping[Any, int | None], *, strict: bool = True
    ) -> Checkpoint[T]:
        """Keep one rank's part of each tensor, for tensor parallelism.

        Tensors are cut as `torch.chunk` cuts them, and a rank past the last chunk gets an empty
        part. One `load` of the result fetches all the parts together, and gives contiguous tensors.

        Parameters
        ----------
        rank, world : int
            This rank's number, from 0, and the number of ranks.
        axes : dict
            From a pattern to the axis to cut along, or to None for no cut. The first pattern that
            matches a name counts, and a tensor with no match stays whole.
        strict : bool
            Whether a pattern that matches nothing is an error.

        Raises
        ------
        ValueError
            If `rank` is not one of `world`, or a tensor has no such axis.

        Examples
        --------
        >>> ckpt = tk.open({"up": np.ones((5, 4)), "down": np.ones((4, 5)), "norm": np.ones(4)})
        >>> [part.shape for part in tk.load(ckpt.partition(1, 2, {"up": 0, "down": 1})).values()]
        [(2, 4), (4, 2), (4,)]
        """
        from .transform import shapes

        if not 0 <= operator.index(rank) < operator.index(world):
            raise ValueError(f"rank must be from 0 to world - 1, and is {rank} of {world}.")
        rules = shapes.rules_of(self._table, axes, strict)
        return self._then(shapes.partition, int(rank), int(world), rules)

    def concat(self, names: Iterable[str], into: str, *, axis: int = 0) -> Checkpoint[T]:
        """Replace several tensors by one that joins them along an axis.

        Parameters
        ----------
        names : list of str
            The tensors to join, in order.
        into : str
            The result's name.
        axis : int
            The axis to join along.

        Raises
        ------
        KeyError
            If a tensor is not there.
        ValueError
            If they differ in dtype or on another axis, or the new name is taken.

        Examples
        --------
        >>> tk.open({"q": np.arange(2), "k": np.arange(1)}).concat(["q", "k"], "qk")["qk"].tolist()
        [0, 1, 0]
        """
        from .transform import shapes

        return self._then(shapes.concat, _names(names), into, axis)

    def adapt(self, *adapters: Callable[[Checkpoint[Any]], Checkpoint[Any]]) -> Checkpoint[T]:
        """Apply adapters, such as those of `tensorkeep.adapters`, one after another.

        Parameters
        ----------
        *adapters : callable
            Functions from a Checkpoint to a Checkpoint.

        Raises
        ------
        TypeError
            If one returns something else.

        Examples
        --------
        >>> def to_half(ckpt):
        ...     return ckpt.cast("float16")
        >>> tk.open({"w": np.ones(2)}).adapt(to_half).infos["w"].code
        'F16'
        """
        result: Checkpoint[T] = Checkpoint(contents_of(self), self._options)
        for adapter in adapters:
            result = adapter(result)
            if not isinstance(result, Checkpoint):
                raise TypeError(
                    f"The adapter {adapter!r} returned a {type(result).__name__}, not a Checkpoint."
                )
        return result


def is_checkpoint(value: object) -> TypeGuard[Checkpoint[Any]]:
    return Checkpoint in value.__class__.__mro__  # isinstance is slow to say no to an ABC


def options_of(source: object) -> OpenOptions:
    return source._options if is_checkpoint(source) else _PLAIN


def load_all(checkpoint: Checkpoint[Any], progress: Progress | None = None) -> dict[str, Any]:
    contents, options = contents_of(checkpoint), checkpoint._options
    table = contents.table
    if not contents.is_foreign or options.views_foreign:
        return load_table(table, options, progress)
    # torch.save and np.savez cut the file short before they read the views that they were given.
    values = load_table(table.guarded(True, False), options, progress)
    if options.framework == "numpy":
        for name, array in values.items():
            array.setflags(
                write=array.flags.writeable and not table[name].tensor.copies_are_read_only()
            )
    return values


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
