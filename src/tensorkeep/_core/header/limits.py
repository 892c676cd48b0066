"""What one file may ask of the machine. Each is checked before the work that it bounds."""

from __future__ import annotations

import numpy as np

from ..errors import FormatError

# The format's own limit. It leaves room for a million tensors with names of 30 characters.
HEADER_BYTES = 100_000_000
INDEX_BYTES = 100_000_000
# Of the data's start. The padding counts towards the header.
ALIGNMENT = 64 << 20
# A config.json, of a model or an adapter.
CONFIG_BYTES = 16 << 20

# The reference's depth: the header, an entry, and 125 levels in an unknown field.
JSON_DEPTH = 127
# A million tensors of four dimensions are 3 million containers and 7 million values.
JSON_CONTAINERS = 6_000_000
JSON_VALUES = 16_000_000

# numpy's own limit.
DIMENSIONS = 32 if np.__version__.startswith("1.") else 64

# The directory is parsed into an object per member, at about 70 bytes of it each.
ZIP_DIRECTORY_BYTES = 16 << 20
# What is read of a pickle. Tensor data lies outside it, or is passed over from protocol 3 on.
PICKLE_BYTES = 256 << 20
# The simplest opcodes are one step each, and a tensor takes about 65.
PICKLE_STEPS = 4_000_000
# The .metadata of a distributed checkpoint takes about 130 steps and as many bytes for each piece,
# and a piece takes at least 800 bytes of a data file. So the data files buy more steps.
LISTING_STEPS, LISTING_BYTES_PER_STEP, MOST_LISTING_STEPS = 16_000_000, 6, 1_200_000_000
# The check that pieces fit together doubles with each axis. A device mesh has two or three.
CUT_AXES = 6
# The code of a TorchScript archive, which is only searched.
SCRIPT_BYTES = 64 << 20
# Keys are hashed and compared on every use.
KEY_LENGTH = 4096
KEY_PARTS = 32
EQUAL_HASHES = 64

# Well inside Python's recursion limit, at three levels of JSON for each.
TREE_DEPTH = 100
TREE_NODES = 2_000_000
# A node of a tree record is at most a key and a value.
TREE_RECORD_VALUES = 2 * TREE_NODES
TREE_RECORD_DEPTH = 3 * TREE_DEPTH + 8
TREE_NAME_CHARACTERS = 200_000_000

# Strides, views and compression let few bytes stand for many.
EXPANSION_FLOOR = 1 << 30
EXPANSION_RATIO = 128


def listing_steps(data_bytes: int) -> int:
    return min(MOST_LISTING_STEPS, LISTING_STEPS + data_bytes // LISTING_BYTES_PER_STEP)


def most_expanded(file_size: int) -> int:
    return EXPANSION_FLOOR + EXPANSION_RATIO * file_size


def check_expansion(claimed: int, file_size: int, label: str) -> None:
    if claimed > most_expanded(file_size):
        raise FormatError(
            f"{label} has {file_size:,} bytes, which its views, strides or compression expand to "
            f"{claimed:,}. The limit is {most_expanded(file_size):,}. "
            "If you trust the file, have its producer save it uncompressed and in full."
        )
