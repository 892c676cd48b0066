"""Files and folders behind fsspec URLs.

`paths` has the Location and the Source. They ask a `Client` for everything, and each store that
needs more than fsspec's common calls has a subclass of that.
"""

try:
    import fsspec  # noqa: F401
except ImportError as error:
    raise ImportError("URLs need fsspec: install tensorkeep with its extra `remote`.") from error

from tensorkeep.storage.remote.paths import locate_url

__all__ = ["locate_url"]
