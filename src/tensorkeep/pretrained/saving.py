"""`save_pretrained`, and the same work for `convert --copy-files`."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkeep.checkpoint import Checkpoint, contents_of, delivery_of, transformed
from tensorkeep.errors import Error, add_note, quoted, warn
from tensorkeep.format import limits
from tensorkeep.format.index import Naming
from tensorkeep.lora.files import CONFIG_FILE as ADAPTER_CONFIG
from tensorkeep.lora.files import FACTOR
from tensorkeep.pretrained import files
from tensorkeep.pretrained.config import Edit
from tensorkeep.read.opener import PathOrURL, open, open_contents
from tensorkeep.storage.beside import read_config
from tensorkeep.storage.locating import locate, resolved
from tensorkeep.storage.location import Location
from tensorkeep.tensor.derived import Apart
from tensorkeep.tensor.table import Table
from tensorkeep.transform.choice import changed
from tensorkeep.write.aliasing import find_aliases
from tensorkeep.write.plan import TORCH_METADATA, SavePlan, plan
from tensorkeep.write.prepared import write
from tensorkeep.write.result import SaveResult
from tensorkeep.write.settings import SaveOptions, Settings, checked

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ASIDE = ".config.json.replaced"


def save_pretrained(
    tensors: Mapping[str, Any],
    folder: PathOrURL,
    *,
    files_from: PathOrURL | Iterable[PathOrURL],
    config: Mapping[str, Any] | None = None,
    **save_options: Unpack[SaveOptions],
) -> SaveResult:
    """Save weights as a folder that transformers or vLLM can load, with a config that fits them.

    The new names and shapes are compared with the base model's. What follows for certain is set in
    config.json: the vocabulary size, the labels, `architectures`, the number of layers and the
    lists that have an entry for each, the dtype, the tie of the output layer, and the end of
    quantisation. Those changes go to the logger "tensorkeep", at the level INFO. Any other
    difference is a warning. An alias that the config does not tie is written in full.

    Parameters
    ----------
    tensors : mapping
        Anything that `save` takes. If they are a peft adapter's, the result is an adapter's folder.
    folder : path or URL
        Where to write. It may be the base's own folder.
    files_from : path or URL, or a list of them
        The base model's folder, and then those of any peft adapters. The tokenizer's files come as
        one set, from the last folder that has a tokenizer. An adapter's own files and model card
        stay behind.
    config : dict, optional
        Keys to set in config.json, with dots for nested ones, as in "text_config.vocab_size".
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
        If the config is known to contradict the weights. Nothing has been written then.
    OSError
        If writing fails. The folder then has its old weights and config, or no config.json.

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
    kind = next((str(own).partition("://")[0] for own in (folder, *paths) if "://" in str(own)), "")
    options = [storage_options if str(own).startswith(f"{kind}://") else None for own in paths]
    folders = list(map(locate, paths, options))
    model = ModelFolder(open(tensors), folders, _weights_in(folders[0], options[0]), config or {})
    if model.edit and model.edit.contradictions:
        raise ValueError(
            f"The config would not fit the weights. {' '.join(model.edit.contradictions)}"
        )
    own: Any = {
        "max_shard_size": "5GB",
        "stem": model.stem,
        "threads": delivery_of(tensors).threads,
    }
    own |= {key: value for key, value in save_options.items() if value is not None}
    _, settings = checked(folder, own)
    if model.edit and model.edit.changed:
        logging.getLogger("tensorkeep").info("Set in config.json: %s", model.edit.changed)
    return model.save(target, target, settings)


def _weights_in(folder: Location, storage_options: Any) -> Table | None:
    usual = [folder.child(name) for name in (Naming().single, Naming().index)]
    for location in usual if files.is_on_the_web(folder) else [folder]:
        with suppress(FileNotFoundError, Error):
            return open_contents(str(location), mode="copy", storage_options=storage_options).table
    return None


class ModelFolder:
    """All that will be written. Every small file is read before the first write."""

    def __init__(
        self,
        checkpoint: Checkpoint[Any],
        folders: Sequence[Location],
        base: Table | None,
        given: Mapping[str, Any],
    ) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise TypeError(
                f"config maps keys of config.json to their values, not {quoted(given)}."
            )
        self.checkpoint, table = checkpoint, contents_of(checkpoint).table
        is_adapter = any(".lora_" in name and FACTOR.fullmatch(name) for name in table)
        sources = files.chosen(folders, is_adapter)
        self.stem = "adapter_model" if ADAPTER_CONFIG in sources else None
        self.edit: Edit | None = None
        if files.CONFIG in sources or given:
            config, adapters = _config(folders[0], files.CONFIG), []
            if self.stem is None:
                adapters = [_config(own, ADAPTER_CONFIG) for own in folders[1:]]
            else:  # the config is that of the adapter's base
                base = table = Table.of({})
            file = contents_of(checkpoint).file
            is_from_base = file is not None and resolved(file.parent()) == resolved(folders[0])
            self.edit = Edit(config, base, table, given, list(filter(None, adapters)), is_from_base)
            for message in self.edit.warnings:
                warn(message)
            if base is None:
                warn(f"{folders[0].label} holds no weights to compare with, so check config.json.")
        elif self.stem is None:
            warn(f"{folders[0].label} holds no config.json, which transformers needs.")
        self._is_plain = bool(self.edit and self.edit.is_dequantized)
        self.files: dict[str, bytes] = {}
        for name, source in sources.items():
            if source.size > limits.SIDE_FILE_BYTES:
                warn(f"{source.label} is left behind: it is over {limits.SIDE_FILE_BYTES:,} bytes.")
            elif not (self._is_plain and name in files.OF_QUANTIZATION):
                self.files[name] = source.read(0, source.size)
        if self.edit and self.edit.changed:
            self.files[files.CONFIG] = (json.dumps(self.edit.config, indent=2) + "\n").encode()

    def plan(self, settings: Settings) -> SavePlan:
        """An alias that the config does not tie is written in full: a loader would make it up."""
        checkpoint, edit = self.checkpoint, self.edit
        aliases = find_aliases(contents_of(checkpoint).table, settings.dedup)
        apart = [
            n for n, (to, view) in aliases.items() if view or not (edit and edit.is_tied(n, to))
        ]
        metadata = checkpoint.metadata if settings.metadata is None else settings.metadata
        settings = settings._replace(metadata={**TORCH_METADATA, **metadata})
        return plan(transformed(checkpoint, _apart, apart), settings)

    def save(self, target: Location, folder: Location, settings: Settings) -> SaveResult:
        """Write the weights to `target`, and the other files into `folder`."""
        planned, config = self.plan(settings), folder.child(files.CONFIG)
        present, is_aside = list[str](), False
        with suppress(FileNotFoundError):
            present = files.names_in(folder)
        old = {name: _bytes_of(folder.child(name)) for name in present if name in self.files}
        new = {name: data for name, data in self.files.items() if old.get(name) != data}

        def set_aside() -> None:
            # From here until the new config is written, the folder has none: never a wrong one.
            nonlocal is_aside
            if files.CONFIG in new and files.CONFIG in old and not folder.commits_at_once():
                is_aside = True
                config.move(folder.child(_ASIDE), settings.durable)

        try:
            result = write(planned, target, settings, set_aside)
            # A file of the old tokenizer or quantisation would override, or outlive, the new.
            has_tokenizer = "tokenizer_config.json" in self.files
            for name in set(present) - self.files.keys():
                is_stale = has_tokenizer and files.is_of_tokenizer(name)
                if is_stale or (self._is_plain and name in files.OF_QUANTIZATION):
                    folder.child(name).remove()
            for name in sorted(new, key=lambda name: name == files.CONFIG):
                if "/" in name:
                    folder.child(name).parent().make_folder()
                with folder.child(name).replacing(settings.durable) as sink:
                    sink.reserve(len(new[name]))
                    sink.write(0, [new[name]])
        except BaseException as error:
            if is_aside:
                add_note(
                    error, f"The old config.json is now {_ASIDE}, as it may not fit the weights."
                )
            raise
        if is_aside:
            folder.child(_ASIDE).remove()
        if ADAPTER_CONFIG not in self.files and ADAPTER_CONFIG in present:
            warn(f"{folder.label} holds {ADAPTER_CONFIG}, so transformers sees an adapter.")
        names = [str(folder.child(name)) for name in self.files]
        size = result.nbytes + sum(map(len, self.files.values()))
        return SaveResult([*names, *result.files], size, result.aliases)


def _apart(table: Table, names: list[str]) -> Table:
    return changed(table, {name: Apart(table[name].tensor) for name in names})


def _config(folder: Location, name: str) -> dict[str, Any]:
    return read_config(folder.child(name), name) or {}


def _bytes_of(file: Location) -> bytes:
    source = file.open("copy", keep_open=False)
    return source.read(0, source.size)
