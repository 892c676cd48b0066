"""Lazy tensors from the calls that would rebuild torch tensors and numpy arrays."""

from __future__ import annotations

from typing import Any

from ...errors import FormatError
from ...header import dtypes, limits
from ...header.dtypes import F4, Spec, unpaired
from ...header.strides import fits
from ...messages import quoted
from ...storage.source import Buffer, Source, Window
from ...tensor.base import Reindex, Tensor, Unreadable
from ...tensor.checksum import Checksum
from ...tensor.rounding import cast
from ...tensor.stored import CONJ, NEG, SWAP, Stored
from .. import ndarrays
from .containers import Container, Storage, read_legacy, storage_of
from .pickles import Call, Global, Persistent, Span
from .pieces import piece_of

_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
# From a tensor or an array in main memory, and the dtype that it had on its device.
_FOR_A_DEVICE = (
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_xla_tensor",
)
# Early releases pickled these as calls of the class.
_CLASSES = {
    "torch.nn.parameter.Parameter",
    "torch.nn.Parameter",
    "torch.nn.parameter.Buffer",
    "torch.autograd.variable.Variable",
    "torch.autograd.Variable",
    "torch.Tensor",
}
_EMBEDDED = "torch.storage._load_from_bytes"  # a storage as a legacy file, in a bare pickle
_EMBEDDED_STEPS = 100  # what opening one costs, besides its own opcodes
_KINDS = {
    "sparse": "is sparse. Save it with to_dense().",
    "qtensor": "is quantized. Save it with dequantize().",
    "meta": "is a meta tensor, which has no values.",
    "nested": "is a nested tensor. Save it with to_padded_tensor().",
}


def is_torch_tensor(node: Any) -> bool:
    if type(node) is Call:
        name = node.name
        if name in _CLASSES:
            return _inner(node) is not None
        return name.startswith("torch.") and ("._rebuild_" in name or name == _EMBEDDED)
    return storage_of(node) is not None


def _inner(node: Call) -> Any:
    """What a call of a tensor's class wraps. A state, if it has one, is set last and so counts."""
    match node.args, node.state:
        case _, (Persistent(), _, _, _):
            return Call(Global("torch._utils._rebuild_tensor"), node.state)
        case (_, (Call() as data, *_)) | ((Call() as data, *_), _):
            return data
    return None


def objects_in(node: Any) -> Any:
    """What a numpy array of objects holds: its one object, or a list. None for any other node."""
    match node:
        case Call(state=(_, shape, dtype, _, list(values))) if _numpy_dtype(dtype)[1:2] == "O":
            return values[0] if shape == () and values else values
    return None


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


def _wrapper_advice(cls: str) -> str:
    name = cls.rpartition(".")[2]
    return (
        f"is a {quoted(name)} ({quoted(cls)}), which wraps other tensors in a way that only its "
        "own code knows. Load it with that library, and save its dequantize() or its inner tensors."
    )


class Builder:
    def __init__(self, source: Source, container: Container) -> None:
        self._source = source
        self._container = container
        self._bytes: dict[tuple[int, str], bytes] = {}
        self._buffers: dict[int, Source] = {}
        self._checksums: dict[Source, Checksum | None] = {}
        self._embedded: dict[int, Container] = {}
        self._steps = container.steps
        self._spans: dict[Span, bytes] = {}
        self._room = limits.PICKLE_BYTES  # for the spans that must be read after all
        self.script = container.script
        self.has_torch = False

    def _damaged(self, name: str, problem: str) -> FormatError:
        return FormatError(
            f"{self._source.label}: tensor {quoted(name)} {problem}. Download or save it again."
        )

    def _unreadable(self, name: str, why: str) -> Tensor:
        return Unreadable(f"{self._source.label}: tensor {quoted(name)} {why}")

    def _storage(self, reference: Any, name: str) -> tuple[Storage | None, Container]:
        if type(reference) is not Call or reference.name != _EMBEDDED:
            return storage_of(reference), self._container
        if id(reference) not in self._embedded:
            file = self._as_source(reference.args[0] if reference.args else None)
            if file is None:
                raise self._damaged(name, "has no data")
            inner = read_legacy(file, True, self._steps - _EMBEDDED_STEPS)
            self._embedded[id(reference)], self._steps = inner, inner.steps
        inner = self._embedded[id(reference)]
        return storage_of(inner.value), inner

    def build(self, node: Any, name: str) -> Tensor:
        described = f"{self._source.label}: tensor {quoted(name)}"
        piece = piece_of(node, lambda inner: self._whole(inner, name), described)
        return piece or self._whole(node, name)

    def _whole(self, node: Any, name: str) -> Tensor:
        tensor, device_dtype = self._build(node, name)
        target = dtypes.BY_TORCH_NAME.get(str(device_dtype).removeprefix("torch."))
        if device_dtype is None or isinstance(tensor, Unreadable) or target is tensor.spec.element:
            return tensor
        if target and target.bits >= 8 and target.family == tensor.spec.element.family != "complex":
            return cast(tensor, target, name)  # numpy held bfloat16 as float32
        return self._unreadable(
            name, f"is stored as {tensor.spec} for the dtype {quoted(device_dtype)}."
        )

    def _build(self, node: Any, name: str) -> tuple[Tensor, str | None]:
        device_dtype = None
        for _ in range(limits.TREE_DEPTH):
            function = node.name.rpartition(".")[2] if type(node) is Call else None
            match function, getattr(node, "args", None):
                case "_rebuild_from_type_v2" | "_rebuild_from_type", (inner, _, tuple(args), _):
                    node = Call(inner, args)
                case _, (inner, *_) if function in _WRAPPERS:
                    node = inner
                case _, (inner, Global() as dtype, *_) if function in _FOR_A_DEVICE:
                    node, device_dtype = inner, dtype.name
                case _ if function and node.name in _CLASSES:
                    node = _inner(node)
                case _:
                    return self._unwrapped(node, name), device_dtype
        raise self._damaged(name, "is not described as torch describes one")

    def _unwrapped(self, node: Any, name: str) -> Tensor:
        if type(node) is Call and numpy_kind(node):
            return self._numpy(node, name)
        self.has_torch = True
        if type(node) is Persistent or (type(node) is Call and node.name == _EMBEDDED):
            storage = self._storage(node, name)[0]
            return self._torch(name, node, 0, (storage.length if storage else 0,), (1,))
        function = node.name.rpartition(".")[2] if type(node) is Call else "_rebuild_tensor"
        match function, getattr(node, "args", None):
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (data, offset, shape, strides, *rest):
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
            case "_rebuild_wrapper_subclass", (Global(name=cls), *_):
                return self._unreadable(name, _wrapper_advice(cls))
            case _ if function.startswith("_rebuild_tensor"):
                raise self._damaged(name, "is not described as torch describes one")
        why = [text for word, text in _KINDS.items() if word in function]
        unknown = f"is made by {quoted(node.name)}, which only torch can run."
        return self._unreadable(name, why[0] if why else unknown)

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
        storage, container = self._storage(reference, name)
        if storage is None:
            raise self._damaged(name, "refers to no storage of a known type")
        torch_name = declared.name.removeprefix("torch.") if declared else storage.dtype
        dtype = dtypes.BY_TORCH_NAME.get(torch_name)
        if dtype is None:
            return self._unreadable(
                name, f"has the dtype {quoted(torch_name)}, which safetensors cannot hold."
            )
        found = container.find(storage)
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
        if source not in self._checksums:
            self._checksums[source] = ndarrays.member_checksum(source, name)
        start += storage.first * storage.itemsize
        adjustments = self._adjustments(name, dtype, flags)
        return Stored(
            source,
            start,
            Spec(dtype, shape),
            offset,
            tuple(strides),
            adjustments,
            self._checksums[source],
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
        typestr, content = _numpy_dtype(dtype), self._as_source(data)
        stored_dtype = ndarrays.dtype_of(typestr)
        # ml_dtypes' F4 and F6 take a byte each here, unlike those in any file.
        if stored_dtype is None or stored_dtype.bits < 8:
            return self._unreadable(
                name, f"has the dtype {quoted(typestr)}, which cannot be read from a pickle."
            )
        problem = dtypes.shape_problem(shape, stored_dtype)
        if problem or content is None:
            raise self._damaged(name, problem or "has no data")
        spec = Spec(stored_dtype, tuple(shape))
        if spec.nbytes != content.size:
            raise self._damaged(
                name, f"is {spec}, which takes {spec.nbytes:,} bytes, and has {content.size:,}"
            )
        tensor = ndarrays.stored(content, 0, spec, typestr, bool(fortran))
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

    def _as_source(self, node: Any) -> Source | None:
        """The bytes that `node` spells, as a source. The same bytes give the same one."""
        if type(node) is Call and node.name == "builtins.bytearray" and node.args:
            node = node.args[0]
        if type(node) is Span:
            span = Window(self._container.pickle, node.offset, node.size)
            return self._buffers.setdefault(id(node), span)
        content = self.as_bytes(node, python2=True)
        if content is None:
            return None
        buffer = Buffer(content, self._source.mode, self._source.label)
        return self._buffers.setdefault(id(content), buffer)

    def _read(self, span: Span) -> bytes:
        if span not in self._spans:
            self._room -= span.size
            if self._room < 0:
                raise FormatError(
                    f"{self._source.label} holds plain bytes past the limit of "
                    f"{limits.PICKLE_BYTES:,}. If you trust the file, save its weights alone."
                )
            self._spans[span] = self._container.pickle.read(span.offset, span.size)
        return self._spans[span]

    def as_bytes(self, node: Any, python2: bool = False) -> bytes | None:
        """The bytes that `node` spells. Protocol 2 has none, and writes a call to encode them."""
        for _ in range(2):
            match node:
                case bytes():
                    return node
                case Span():
                    return self._read(node)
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
