"""The API of the `safetensors` package, version 0.8.0, on tensorkeep's reader and writer.

Like that package it sees stored tensors only, and takes tensorkeep's records for plain metadata.
"""

from tensorkeep.compat._errors import SafetensorError
from tensorkeep.compat._install import VERSION as __version__
from tensorkeep.compat._install import install
from tensorkeep.compat._reading import PySafeSlice, TensorMeta, deserialize, safe_open
from tensorkeep.compat._writing import TensorSpec, serialize, serialize_file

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

# The real package has it loaded, so some programs reach it as an attribute.
from tensorkeep.compat import _safetensors_rust  # noqa: F401
