"""`Header`: the codec, for a program that handles the bytes itself."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError, public
from ..header import codec, dtypes, records
from ..header.dtypes import DTypeLike, Shape, Spec
from ..messages import quoted
from ..storage.incoming import Incoming
from ..storage.locating import locate
from . import sniff
from .opener import BytesLike, PathOrURL, Readable
from .streams import receive_header

_LABEL = "<bytes>"
_ONLY_SAFETENSORS = "Only safetensors has such a header. tensorkeep.open reads the other formats."


class HeaderEntry(NamedTuple):
    code: str
    dtype: np.dtype[Any]
    shape: Shape
    start: int
    stop: int


@public
class Header:
    """The header of a safetensors file: where each tensor lies, and the metadata.

    Make one with `parse`, `read` or `build`. It is the code that `open` and `save` use. It knows
    only what the format does: our records stay in `metadata` as text, so it lists no aliases.

    Attributes
    ----------
    tensors : mapping
        Each name's entry, in file order. An entry has the safetensors `code` of its dtype, the
        numpy `dtype`, the `shape`, and the `start` and `stop` of its bytes, counted from the start
        of the file.
    metadata : dict of str to str
        It is empty if the file has none.
    data_start : int
        Where the first tensor starts, which is the length of `to_bytes()`.
    file_size : int
        The size of the whole file.

    Examples
    --------
    >>> data = tk.dumps({"w": np.arange(3, dtype="int32")})
    >>> header = tk.Header.parse(data[: tk.Header.length(data[:8])])
    >>> entry = header.tensors["w"]
    >>> np.frombuffer(data[entry.start : entry.stop], entry.dtype).tolist()
    [0, 1, 2]
    """

    def __init__(self, data: bytes, columns: codec.HeaderColumns) -> None:
        self._data = data
        self.data_start = start = columns.data_start
        self.file_size = columns.file_size
        self.metadata: dict[str, str] = columns.metadata or {}
        rows = zip(columns.names, columns.specs, columns.begins, columns.ends, strict=True)
        self.tensors: Mapping[str, HeaderEntry] = MappingProxyType(
            {
                name: HeaderEntry(s.element.code, s.dtype, s.shape, start + begin, start + end)
                for name, s, begin, end in rows
            }
        )

    @staticmethod
    def length(prefix: BytesLike) -> int:
        """How many of a file's first bytes `parse` needs.

        Parameters
        ----------
        prefix : bytes-like
            At least the file's first 8 bytes.

        Raises
        ------
        FormatError
            If there are fewer, or they do not begin a safetensors file.
        """
        start = bytes(memoryview(prefix).cast("B")[: sniff.PREFIX_BYTES])
        if len(start) < 8:
            raise FormatError(f"The length of a header takes 8 bytes, and these are {len(start)}.")
        sniff.check_is_safetensors(start, _LABEL, _ONLY_SAFETENSORS)
        return 8 + codec.length(start, None, _LABEL)

    @staticmethod
    def parse(prefix: BytesLike) -> Header:
        """Parse a file's first bytes, with every check of the format that needs no data.

        Compare `file_size` with the size of the file, which this cannot see.

        Parameters
        ----------
        prefix : bytes-like
            At least as many bytes as `length` says. Any more are ignored.

        Raises
        ------
        FormatError
            If there are too few, or the header is not valid or is past a limit.
        """
        size = Header.length(prefix)
        data = bytes(memoryview(prefix).cast("B")[:size])
        codec.length(data, len(data), _LABEL)
        return Header(data, codec.decode(data[8:], None, _LABEL))

    @staticmethod
    def read(
        source: PathOrURL | Readable, *, storage_options: Mapping[str, Any] | None = None
    ) -> Header:
        """Read the header of one file, and none of its data.

        Parameters
        ----------
        source : path, URL or binary stream
            A stream is read from where it stands, and is left at the first byte of the data.
        storage_options : dict, optional
            Passed to fsspec for a URL.

        Raises
        ------
        FormatError
            As for `parse`, or if a path or a URL has another size than its header says.
        OSError
            If it cannot be read.
        """
        if not isinstance(source, (str, os.PathLike)):
            if not hasattr(source, "read"):
                raise TypeError(
                    f"The source is a path, a URL or a stream, not a {type(source).__name__}. For "
                    "bytes, use Header.parse."
                )
            return Header(*receive_header(Incoming(source)))
        file = locate(source, storage_options).open("copy", keep_open=False)
        prefix = sniff.Probe(file).prefix
        sniff.check_is_safetensors(prefix, file.label, _ONLY_SAFETENSORS)
        data = file.read(0, 8 + codec.length(prefix, file.size, file.label))
        return Header(data, codec.decode(data[8:], file.size, file.label))

    @staticmethod
    def build(
        specs: Mapping[str, tuple[DTypeLike, Iterable[int]]],
        *,
        metadata: Mapping[str, str] | None = None,
        align: int = 8,
    ) -> Header:
        """Lay tensors out as `save` does.

        Its bytes, and then each tensor's in the order of `tensors`, are what `dumps` gives.

        Parameters
        ----------
        specs : mapping
            Each name's dtype and shape.
        metadata : dict of str to str, optional
            It may hold the records of a header that was parsed.
        align : int
            As for `save`.

        Raises
        ------
        TypeError, ValueError
            If a name, a dtype, a shape or an option is wrong.
        """
        names, found = list(specs), []
        codec.check_names(names)
        for name, (dtype, shape) in specs.items():
            element = dtypes.resolve(dtype)
            found.append(Spec(element, dtypes.checked_shape(shape, element)))
            if not found[-1].fills_bytes():
                raise ValueError(f"Tensor {quoted(name)} {codec.unfilled(found[-1])}. Pad it.")
        order = codec.file_order(names, found, codec.checked_align(align))
        fields = records.check_metadata(metadata, allow_records=True) if metadata else None
        names, found = [names[row] for row in order], [found[row] for row in order]
        return Header.parse(codec.encode(names, found, fields, align))

    def to_bytes(self) -> bytes:
        """All that comes before the data: the length, the JSON and its padding."""
        return self._data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Header) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Header.parse, (self._data,)

    def __repr__(self) -> str:
        return f"<Header of {len(self.tensors):,} tensors, for a file of {self.file_size:,} bytes>"
