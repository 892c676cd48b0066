"""Stands in for the safetensors package: importing it gives `tensorkeep.compat`."""

import sys

try:
    from tensorkeep.compat import install
except ModuleNotFoundError as error:
    raise ImportError(
        "This safetensors is tensorkeep's stand-in, and tensorkeep is missing. In its clone, run "
        "`pip install . ./drop-in`."
    ) from error

# An import gives whatever it then finds in sys.modules.
del sys.modules[__name__]
install()
