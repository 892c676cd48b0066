"""Lazy tensors from the calls that would rebuild torch tensors and numpy arrays."""

from __future__ import annotations

from typing import Any

from tensorkeep.errors import FormatError, quoted
from tensorkeep.format import dtypes, limits
from tensorkeep.format.dtypes import F4, Spec, unpaired
from tensorkeep.format.pickles import Call, Global, Persistent
from tensorkeep.format.strides import fits
from tensorkeep.read import numpy
from tensorkeep.read.pytorch.containers import Container, storage_of
from tensorkeep.storage.source import Buffer, Source
from tensorkeep.tensor.base import Reindex, Tensor, Unreadable
from tensorkeep.tensor.checksum import Checksum
from tensorkeep.tensor.stored import CONJ, NEG, SWAP, Stored

_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_KINDS = {
    "sparse": "is sparse. Save it with to_dense().",
    "qtensor": "is quantized. Save it with dequantize().",
    "meta": "is a meta tensor, which has no values.",
    "nested": "is a nested tensor. Save it with to_padded_tensor().",
}


def is_torch_tensor(node: Any) -> bool:
    if type(node) is Call:
        return node.name.startswith("torch.") and "._rebuild_" in node.name
    return storage_of(node) is not None


def numpy_kind(node: Call) -> str | None:
    """The function that rebuilds `node`, if that is an array or scalar of numbers."""
    module, _, function = node.name.rpartition(".")
    if module.startswith(("numpy.core.", "numpy._core.")):
        match function, node.args, node.state:
            case (
                ("scalar", (dtype, _), _)
                | ("_frombuffer", (_, dtype, *_), _)
                | ("_reconstruct", _, (_, _, dtype, _, _))
            ):
                return function if _numpy_dtype(dtype)[1:2] in tuple("biufc.") else None
    return None


def _numpy_dtype(node: Any) -> str:
    """A type string such as "<f4", or "<.bfloat16" for one of ml_dtypes'."""
    match node:
        case Call(
            name="numpy.dtype", args=(code, *_), state=(_, "<" | ">" | "|" | "=" as order, *_)
        ):
            if isinstance(code, Global) and code.name.startswith("ml_dtypes."):
                return f"{order}.{code.name.rpartition('.')[2]}"
            if isinstance(code, str) and code[:1].isalpha():
                return f"{order}{code[:32]}"
    return ""


class Builder:
    def __init__(self, source: Source, container: Container) -> None:
        self._source = source
        self._container = container
        self._bytes: dict[tuple[int, str], bytes] = {}
        self._buffers: dict[int, Buffer] = {}
        self._checksums: dict[str, Checksum | None] = {}

    def _damaged(self, name: str, problem: str) -> FormatError:
        return FormatError(
            f"{self._source.label}: tensor {quoted(name)} {problem}. Download or save the "
            "file again."
        )

    def _unreadable(self, name: str, why: str) -> Tensor:
        return Unreadable(f"{self._source.label}: tensor {quoted(name)} {why}")

    def build(self, node: Any, name: str) -> Tensor:
        for _ in range(limits.TREE_DEPTH):
            if type(node) is Persistent:
                storage = storage_of(node)
                return self._torch(name, node, 0, (storage.length if storage else 0,), (1,))
            if type(node) is not Call:
                break
            if numpy_kind(node):
                return self._numpy(node, name)
            function = node.name.rpartition(".")[2]
            match function, node.args:
                case "_rebuild_tensor" | "_rebuild_tensor_v2", (
                    data,
                    offset,
                    shape,
                    strides,
                    *rest,
                ):
                    return self._torch(name, data, offset, shape, strides, None, *rest[2:3])
                case "_rebuild_tensor_v3", (
                    data,
                    offset,
                    shape,
                    strides,
                    _,
                    _,
                    Global() as dtype,
                    *rest,
                ):
                    return self._torch(name, data, offset, shape, strides, dtype, *rest[:1])
                case "_rebuild_from_type_v2" | "_rebuild_from_type", (inner, _, tuple(args), _):
                    node = Call(inner, args)
                case _, (inner, *_) if function in _WRAPPERS:
                    node = inner
                case _ if function.startswith("_rebuild_tensor"):
                    break
                case _:
                    why = [text for word, text in _KINDS.items() if word in function]
                    return self._unreadable(
                        name,
                        why[0]
                        if why
                        else f"is made by {quoted(node.name)}, which only torch can run.",
                    )
        raise self._damaged(name, "is not described as torch describes one")

    def _torch(
        self,
        name: str,
        reference: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        declared: Global | None = None,
        flags: Any = None,
    ) -> Tensor:
        storage = storage_of(reference)
        if storage is None:
            raise self._damaged(name, "refers to no storage of a known type")
        torch_name = declared.name.removeprefix("torch.") if declared else storage.dtype
        dtype = dtypes.BY_TORCH_NAME.get(torch_name)
        if dtype is None:
            return self._unreadable(
                name, f"has the dtype {quoted(torch_name)}, which safetensors cannot hold."
            )
        found = self._container.find(storage)
        if found is None:
            raise self._damaged(
                name, f"is in the storage {quoted(storage.key)}, which is missing or cut short"
            )
        source, start, present = found
        if present < storage.numel * storage.itemsize:
            wanted = storage.numel * storage.itemsize
            raise self._damaged(
                name, f"is cut short: its storage should have {wanted:,} bytes and has {present:,}"
            )
        problem = dtypes.shape_problem(shape, dtype)
        problem = problem or dtypes.shape_problem(unpaired(dtype, tuple(shape)), dtype)
        if problem:
            raise self._damaged(name, problem)
        shape, room = tuple(shape), storage.length * storage.itemsize // dtype.itemsize
        if not fits(offset, shape, strides, room):
            raise self._damaged(
                name, f"of shape {shape} reaches outside its storage of {room:,} elements"
            )
        if dtype is F4:
            if not shape or (strides[-1] != 1 and shape[-1] > 1):
                return self._unreadable(
                    name,
                    "is F4 whose pairs do not lie along its last axis. Save it with contiguous().",
                )
            offset, shape, strides = (
                offset * 2,
                unpaired(F4, shape),
                (*[s * 2 for s in strides[:-1]], 1),
            )
        if storage.key not in self._checksums:
            self._checksums[storage.key] = numpy.member_checksum(source, name)
        start += storage.first * storage.itemsize
        adjustments = self._adjustments(name, dtype, flags)
        return Stored(
            source,
            start,
            Spec(dtype, shape),
            offset,
            tuple(strides),
            adjustments,
            self._checksums[storage.key],
        )

    def _adjustments(self, name: str, dtype: dtypes.DType, flags: Any) -> int:
        adjustments = SWAP if self._container.big_endian and dtype.itemsize > 1 else 0
        match flags:
            case None:
                return adjustments
            case Call(items=items) if len(items) <= 16:
                on = [
                    key for key, value in zip(items[::2], items[1::2], strict=True) if value is True
                ]
                if "neg" not in on or dtype.family != "bool":
                    return (
                        adjustments
                        | CONJ * ("conj" in on and dtype.family == "complex")
                        | NEG * ("neg" in on)
                    )
        raise self._damaged(name, "has flags that make no sense")

    def _numpy(self, node: Call, name: str) -> Tensor:
        axes = None
        match numpy_kind(node), node.args, node.state:
            case "scalar", (dtype, data), _:
                shape, fortran = (), False
            case "_frombuffer", (data, dtype, shape, order, *rest), _:
                fortran, axes = order == "F", rest[0] if rest and order == "K" else None
            case "_reconstruct", _, (_, shape, dtype, fortran, data):
                pass
            case _:
                raise self._damaged(name, "is not described as numpy describes an array")
        typestr, content = _numpy_dtype(dtype), self.as_bytes(data, python2=True)
        own = numpy.dtype_of(typestr)
        # ml_dtypes' F4 and F6 take a byte each here, unlike those in any file.
        if own is None or own.bits < 8:
            return self._unreadable(
                name, f"has the dtype {quoted(typestr)}, which cannot be read from a pickle."
            )
        problem = dtypes.shape_problem(shape, own)
        if problem or content is None:
            raise self._damaged(name, problem or "has no data")
        spec = Spec(own, tuple(shape))
        if spec.nbytes != len(content):
            raise self._damaged(
                name, f"is {spec}, which takes {spec.nbytes:,} bytes, and has {len(content):,}"
            )
        buffer = self._buffers.setdefault(
            id(content), Buffer(content, self._source.mode, self._source.label)
        )
        tensor = numpy.stored(buffer, 0, spec, typestr, bool(fortran))
        if axes is None:
            return tensor
        if (
            type(axes) is not tuple
            or len(axes) != len(spec.shape)
            or any(type(a) is not int for a in axes)
            or sorted(axes) != list(range(len(axes)))
        ):
            raise self._damaged(name, "has an order of axes that makes no sense")
        return tensor.reindex(Reindex.of(spec.shape, axes=axes))

    def as_bytes(self, node: Any, python2: bool = False) -> bytes | None:
        """The bytes that `node` spells. Protocol 2 has none, and writes a call to encode them."""
        for _ in range(2):
            match node:
                case bytes():
                    return node
                case str() if python2:
                    return self._encoded(node, "utf-8")
                case Call(name="_codecs.encode", args=(str(text), "latin1")):
                    return self._encoded(text, "latin1")
                case Call(name="builtins.bytes" | "builtins.bytearray", args=args):
                    node = args[0] if args else b""
        return None

    def _encoded(self, text: str, encoding: str) -> bytes | None:
        # Once for each string, however many calls share it.
        if (id(text), encoding) not in self._bytes:
            try:
                self._bytes[id(text), encoding] = text.encode(encoding, "surrogateescape")
            except UnicodeEncodeError:
                raise FormatError(
                    f"{self._source.label} holds bytes that are damaged. Download it again."
                ) from None
        return self._bytes[id(text), encoding]
