"""`safetensors._safetensors_rust`, from which some programs import."""

from ._errors import SafetensorError
from ._reading import PySafeSlice, TensorMeta, deserialize, safe_open
from ._writing import TensorSpec, serialize, serialize_file

__version__ = "0.8.0"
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
