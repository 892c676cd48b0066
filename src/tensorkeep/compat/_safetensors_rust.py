"""`safetensors._safetensors_rust`, from which some programs import."""

from tensorkeep.compat import (
    SafetensorError,
    TensorSpec,
    __version__,
    deserialize,
    safe_open,
    serialize,
    serialize_file,
)

__all__ = [
    "SafetensorError",
    "TensorSpec",
    "__version__",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]
