"""`set_metadata`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensorkeep.format import records
from tensorkeep.read.opener import PathOrURL
from tensorkeep.storage.locating import locate
from tensorkeep.tensor.transfer import Meter, Progress
from tensorkeep.tools.changing import changing, check_current
from tensorkeep.write.plan import FilePlan
from tensorkeep.write.prepared import write_file


def set_metadata(
    path: PathOrURL,
    metadata: Mapping[str, str],
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
) -> None:
    """Replace a saved checkpoint's metadata. Its tensors and records stay as they are.

    Each file is rewritten atomically. Shards are replaced one after another.

    Parameters
    ----------
    path : path or URL
        A safetensors file, a shard index or a folder.
    metadata : dict of str to str
        All the new metadata.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    stem, variant : str, optional
        Which of a folder's checkpoints, as in `stem.variant.safetensors`.

    Raises
    ------
    FormatError
        If it is not a sound safetensors checkpoint.
    Error
        If another save replaced a file meanwhile.

    Examples
    --------
    >>> _ = tk.save({"w": np.ones(2)}, "model.safetensors")
    >>> tk.set_metadata("model.safetensors", {"license": "mit"})
    >>> tk.open("model.safetensors").metadata
    {'license': 'mit'}
    """
    location = locate(path, storage_options)
    fields = records.check_metadata(metadata)
    with changing(location, stem, variant) as saved:
        # Everything is checked before the first file changes.
        plans = []
        for file in saved.files:
            kept = {k: v for k, v in file.metadata.items() if k.startswith(records.PREFIX)}
            file.location.check_can_replace()
            stored = file.table.take(range(len(file.header.names)))  # the aliases come last
            plans.append(FilePlan(stored, fields | kept or None))
        meter = Meter(progress, sum(plan.size for plan in plans))
        for plan, file in zip(plans, saved.files, strict=True):
            write_file(
                plan,
                file.location.only_if(file.source),
                True,
                meter,
                partial(check_current, [file.source]),
            )
