"""`save_pretrained`."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..._core.errors import public
from ..._core.header.index import Naming
from ..._core.options import OpenOptions
from ..._core.reader.opener import PathOrURL, open, read_location
from ..._core.storage.locating import locate
from ..._core.storage.location import Location
from ..._core.tensor.contents import Contents
from ..._core.writer.options import SaveKeywords, SaveOptions, destination
from ..._core.writer.writing import SaveResult
from . import side_files
from .folder import ModelFolder

if TYPE_CHECKING:
    from typing_extensions import Unpack


@public
def save_pretrained(
    tensors: Mapping[str, Any],
    folder: PathOrURL,
    *,
    files_from: PathOrURL | Iterable[PathOrURL],
    config: Mapping[str, Any] | None = None,
    also: str | Iterable[str] = (),
    **save_options: Unpack[SaveKeywords],
) -> SaveResult:
    """Save weights as a folder that transformers or vLLM can load, with a config that fits them.

    The new names and shapes are compared with the base model's. What follows from them is set in
    config.json: the vocabulary size, the labels, `architectures`, the number of layers and the keys
    that go by their numbers, the dtype, the tie of the output layer, and the quantisation. Those
    changes go to the logger "tensorkeep", at the level INFO. If any name or shape differs, or a
    layer has moved, transformers builds the result on the meta device, and that must fit the
    weights. An alias that the config does not tie is written in full.

    Only the model is published. Of the other files, that is those that the libraries read, the code
    that `auto_map` names, the model card and the licence. The rest are logged, and stay behind. A
    saved tree's plain values, such as a run's arguments, are not written.

    Parameters
    ----------
    tensors : mapping
        Anything that `save` takes. If they are a peft adapter's, the result is an adapter's folder.
        The state of a live model gets its base's names, less the wrappers of DDP and
        `torch.compile`. That of a whole peft model is merged.
    folder : path or URL
        Where to write. It may be the base's own folder.
    files_from : path or URL, or a list of them
        The base model's folder, and then those of any peft adapters. The tokenizer's files come as
        one set, from the last folder that has a tokenizer. An adapter's own files and model card
        stay behind.
    config : dict, optional
        Keys to set in config.json, with dots for nested ones, as in "text_config.vocab_size".
        Where transformers cannot check the result, passing this says that you have.
    also : str or list of str
        Globs for more files to carry from those folders, such as `*.png`.
    **save_options
        The options of `save`, except `group`. `max_shard_size` is "5GB" by default, and the
        metadata gets `{"format": "pt"}` if it has no format.

    Returns
    -------
    SaveResult
        Its `files` has the other files first, and then the weights.

    Raises
    ------
    ValueError
        If the config would not fit the weights, or that cannot be checked and our edits do not
        explain every difference. Also if a glob matches no file, or `folder` holds an adapter's
        config and this is a whole model. Nothing has been written then.
    OSError
        If writing fails. The folder is then all old or all new, or has no config.json.

    Examples
    --------
    >>> import json, pathlib
    >>> _ = tk.save({f"layers.{i}.w": np.ones(2) for i in range(3)}, "base", stem="model")
    >>> _ = pathlib.Path("base/config.json").write_text('{"num_hidden_layers": 3}')
    >>> pruned = tk.open("base").select(exclude="layers.1").renumber()
    >>> _ = tk.save_pretrained(pruned, "small", files_from="base")
    >>> json.loads(pathlib.Path("small/config.json").read_text())
    {'num_hidden_layers': 2}
    """
    if save_options.get("group") is not None:
        raise ValueError(
            "save_pretrained takes no group. Call save on every rank, and this on one."
        )
    if not isinstance(tensors, Mapping) or not isinstance(folder, (str, os.PathLike)):
        raise TypeError("save_pretrained takes a mapping of tensors, and then a path or a URL.")
    paths = [files_from] if isinstance(files_from, (str, os.PathLike)) else list(files_from)
    if not paths:
        raise ValueError("files_from needs the base model's folder.")
    storage_options = save_options.get("storage_options")
    target = locate(folder, storage_options)
    # Options are for one kind of store: the destination's, or else the base's.
    kind = next(
        (str(path).partition("://")[0] for path in (folder, *paths) if "://" in str(path)), ""
    )
    logins = [storage_options if str(path).startswith(f"{kind}://") else None for path in paths]
    folders = list(map(locate, paths, logins))
    globs = [also] if isinstance(also, str) else list(also)
    model = ModelFolder(open(tensors), folders, _weights_in(folders[0]), config, globs)
    given: Any = {key: value for key, value in save_options.items() if value is not None}
    options = SaveOptions.of({"max_shard_size": "5GB", "stem": model.stem} | given).checked(tensors)
    destination(target, options)
    if model.edit and model.edit.changed:
        logging.getLogger("tensorkeep").info("Set in config.json: %s", model.edit.changed)
    if model.left:
        logging.getLogger("tensorkeep").info("Left behind (also= carries them): %s", model.left)
    return model.save(target, options)


def _weights_in(folder: Location) -> Contents | None:
    usual = [folder.child(name) for name in (Naming().single, Naming().index)]
    for location in usual if side_files.is_on_the_web(folder) else [folder]:
        with suppress(FileNotFoundError):
            return read_location(location, OpenOptions("copy"))
    return None
