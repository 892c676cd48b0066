"""`safetensors._safetensors_rust`, from which some programs import."""

from tensorkeep.compat._errors import SafetensorError
from tensorkeep.compat._install import VERSION as __version__
from tensorkeep.compat._reading import PySafeSlice, TensorMeta, deserialize, safe_open
from tensorkeep.compat._writing import TensorSpec, serialize, serialize_file

__all__ = [
    "PySafeSlice",
    "SafetensorError",
    "TensorMeta",
    "TensorSpec",
    "__version__",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]
