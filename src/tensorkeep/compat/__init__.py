"""The API of the `safetensors` package, version 0.8.0, on tensorkeep's reader and writer.

Like that package it sees stored tensors only, and takes tensorkeep's records for plain metadata.
"""

from ._errors import SafetensorError
from ._install import install
from ._reading import PySafeSlice, TensorMeta, deserialize, safe_open
from ._safetensors_rust import __version__
from ._writing import TensorSpec, serialize, serialize_file

__all__ = [
    "PySafeSlice",
    "SafetensorError",
    "TensorMeta",
    "TensorSpec",
    "__version__",
    "deserialize",
    "install",
    "safe_open",
    "serialize",
    "serialize_file",
]
