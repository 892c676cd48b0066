"""PyTorch files made opcode by opcode, with no torch: seeds for fuzzing, and inputs for tests."""

import io
import pickle
import struct
import zipfile


class Raw(bytes):
    """Opcodes, to be copied as they are."""


def ops(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, tuple):
        return Raw(b"(" + b"".join(map(ops, value)) + b"t")
    if isinstance(value, list):
        return Raw(b"](" + b"".join(map(ops, value)) + b"e")
    if isinstance(value, dict):
        return Raw(b"}(" + b"".join(ops(k) + ops(v) for k, v in value.items()) + b"u")
    if isinstance(value, str):
        return Raw(b"X" + struct.pack("<I", len(value.encode())) + value.encode())
    return Raw(pickle.dumps(value, 3)[2:-1])


def name(dotted):
    module, _, attribute = dotted.rpartition(".")
    return Raw(f"c{module}\n{attribute}\n".encode())


def call(function, *args, state=None):
    return Raw(name(function) + ops(args) + b"R" + (b"" if state is None else ops(state) + b"b"))


def storage(numel, key="0", kind="Float", extra=()):
    return Raw(ops(("storage", name(f"torch.{kind}Storage"), key, "cpu", numel, *extra)) + b"Q")


def tensor(data, shape, strides, offset=0, *flags):
    hooks = call("collections.OrderedDict")
    return call(
        "torch._utils._rebuild_tensor_v2", data, offset, shape, strides, False, hooks, *flags
    )


def pickled(value):
    return b"\x80\x02" + ops(value) + b"."


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member, data in members.items():
            archive.writestr(zipfile.ZipInfo(member), data, compression)
    return buffer.getvalue()


def zip_file(value, storages=(), compression=zipfile.ZIP_STORED, **others):
    members = {
        "data.pkl": pickled(value),
        **{f"data/{k}": v for k, v in dict(storages).items()},
        **others,
    }
    return zipped({f"archive/{member}": data for member, data in members.items()}, compression)


def legacy_file(value, storages):
    """`storages` maps each key to its element count and its bytes."""
    pickles = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, value, list(storages)]
    records = [struct.pack("<q", count) + data for count, data in storages.values()]
    return b"".join([*map(pickled, pickles), *records])


def listing(pieces, size, length):
    """The .metadata of a distributed checkpoint: one tensor, whose pieces all are one archive."""

    def shape(lengths):
        return call("torch.Size", lengths)

    def of(kind, state):
        return call(f"torch.distributed.checkpoint.metadata.{kind}", state=state)

    chunks = [
        of("ChunkStorageMetadata", {"offsets": shape(a), "sizes": shape(n)}) for a, n in pieces
    ]
    properties = of("TensorProperties", (name("torch.float32"),))
    item = {"properties": properties, "size": shape(size), "chunks": chunks}
    place = of("StorageInfo", {"relative_path": "__0_0.distcp", "offset": 0, "length": length})
    fields = {
        "state_dict_metadata": {"m.w": of("TensorStorageMetadata", item)},
        "storage_data": {
            of("MetadataIndex", {"fqn": "m.w", "offset": shape(at)}): place for at, _ in pieces
        },
        "planner_data": {"m.w": ("m", "w")},
    }
    return pickled(of("Metadata", fields))
