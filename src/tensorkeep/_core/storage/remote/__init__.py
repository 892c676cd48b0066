"""Files and folders behind fsspec URLs.

`paths` has the Location and the Source. They ask a `Client` for everything, and each store that
needs more than fsspec's common calls has a subclass of that.

    client     the base classes, and the caches
    ranged     reads ranges of a URL, for HTTP and the Hub: redirects and retries
    uploads    sends a file in parts, side by side
    failures   turns a client's errors into OSErrors, and waits in ways that Ctrl-C can end
"""

try:
    import fsspec  # noqa: F401
except ImportError as error:
    raise ImportError("URLs need fsspec: install tensorkeep with its extra `remote`.") from error

from .paths import locate_url

__all__ = ["locate_url"]
