"""`save_pretrained`, and the same work for `convert --copy-files`."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..._core.checkpoint import Checkpoint, contents_of
from ..._core.errors import add_note, public, warn
from ..._core.header.dtypes import U8, Spec
from ..._core.header.index import Naming
from ..._core.messages import quoted
from ..._core.options import OpenOptions
from ..._core.reader import arrays
from ..._core.reader.opener import PathOrURL, open, read_location
from ..._core.storage.configs import read_config
from ..._core.storage.locating import locate, resolved
from ..._core.storage.location import Location
from ..._core.storage.source import Buffer, Source
from ..._core.tensor.base import Tensor
from ..._core.tensor.derived import Untied
from ..._core.tensor.equality import are_equal
from ..._core.tensor.stored import Stored
from ..._core.tensor.table import Table
from ..._core.tensor.transfer import transfer
from ..._core.transform.choice import changed
from ..._core.writer.aliasing import find_aliases
from ..._core.writer.emitting import IntoSink
from ..._core.writer.options import SaveKeywords, SaveOptions, destination
from ..._core.writer.plan import TORCH_METADATA, SavePlan, plan
from ..._core.writer.writing import SaveResult, write
from ..lora.parts import CONFIG_FILE as ADAPTER_CONFIG
from ..lora.parts import FACTOR
from . import side_files
from .config import Edit

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ASIDE = ".config.json.replaced"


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

    The new names and shapes are compared with the base model's. What follows for certain is set in
    config.json: the vocabulary size, the labels, `architectures`, the number of layers and the
    lists that have an entry for each, the dtype, the tie of the output layer, and the end of
    quantisation. Those changes go to the logger "tensorkeep", at the level INFO. Any other
    difference is a warning. An alias that the config does not tie is written in full.

    Only the model is published. Of the other files, that is those that the libraries read, the code
    that `auto_map` names, the model card and the licence. The rest are logged, and stay behind. A
    saved tree's plain values, such as a run's arguments, are not written.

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
        If the config is known to contradict the weights, a glob matches no file, or `folder` holds
        an adapter's config and this is a whole model. Nothing has been written then.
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
    kind = next(
        (str(path).partition("://")[0] for path in (folder, *paths) if "://" in str(path)), ""
    )
    logins = [storage_options if str(path).startswith(f"{kind}://") else None for path in paths]
    folders = list(map(locate, paths, logins))
    globs = [also] if isinstance(also, str) else list(also)
    model = ModelFolder(open(tensors), folders, _weights_in(folders[0]), config or {}, globs)
    given: Any = {key: value for key, value in save_options.items() if value is not None}
    options = SaveOptions.of({"max_shard_size": "5GB", "stem": model.stem} | given).checked(tensors)
    destination(target, options)
    if model.edit and model.edit.changed:
        logging.getLogger("tensorkeep").info("Set in config.json: %s", model.edit.changed)
    if model.left:
        logging.getLogger("tensorkeep").info("Left behind (also= carries them): %s", model.left)
    return model.save(target, target, options)


def _weights_in(folder: Location) -> Table | None:
    usual = [folder.child(name) for name in (Naming().single, Naming().index)]
    for location in usual if side_files.is_on_the_web(folder) else [folder]:
        with suppress(FileNotFoundError):
            return read_location(location, OpenOptions("copy")).table
    return None


class ModelFolder:
    """All that will be written. Every file is opened before the first write."""

    def __init__(
        self,
        checkpoint: Checkpoint[Any],
        folders: Sequence[Location],
        base: Table | None,
        given: Mapping[str, Any],
        also: Sequence[str],
    ) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise TypeError(
                f"config maps keys of config.json to their values, not {quoted(given)}."
            )
        self.checkpoint, table = checkpoint, contents_of(checkpoint).table
        is_adapter = any(".lora_" in name and FACTOR.fullmatch(name) for name in table)
        sources, self.left = side_files.chosen(folders, is_adapter, also)
        self.stem = "adapter_model" if ADAPTER_CONFIG in sources else None
        self.edit: Edit | None = None
        if side_files.CONFIG in sources or given:
            config, adapters = _config(folders[0], side_files.CONFIG), []
            if self.stem is None:
                adapters = [_config(folder, ADAPTER_CONFIG) for folder in folders[1:]]
            else:  # the config is that of the adapter's base
                base = table = Table.of({})
            file = contents_of(checkpoint).file
            is_from_base = file is not None and resolved(file.parent()) == resolved(folders[0])
            self.edit = Edit(config, base, table, given, list(filter(None, adapters)), is_from_base)
            if self.edit.contradictions:
                raise ValueError(
                    f"The config would not fit the weights. {' '.join(self.edit.contradictions)}"
                )
            for message in self.edit.warnings:
                warn(message)
            if base is None:
                warn(f"{folders[0].label} holds no weights to compare with, so check config.json.")
        elif self.stem is None:
            warn(f"{folders[0].label} holds no config.json, which transformers needs.")
        self._is_plain = bool(self.edit and self.edit.is_dequantized)
        self.files = {
            name: source
            for name, source in sources.items()
            if not (self._is_plain and name in side_files.OF_QUANTIZATION)
        }
        if self.edit and self.edit.changed:
            text = json.dumps(self.edit.config, indent=2) + "\n"
            self.files[side_files.CONFIG] = Buffer(text.encode(), "view")

    def replaced_in(self, folder: Location) -> tuple[set[str], set[str]]:
        """The files of `folder` that a save will overwrite, and those that it will delete."""
        present: set[str] = set()
        with suppress(FileNotFoundError):
            present = set(side_files.names_in(folder))
        if ADAPTER_CONFIG in present and ADAPTER_CONFIG not in self.files:
            raise ValueError(
                f"{folder.label or '.'} holds {ADAPTER_CONFIG}, so transformers would load an "
                "adapter from it, and not this model. Save to another folder."
            )
        # A file of the old tokenizer or quantisation would override, or outlive, the new.
        stale = set(side_files.OF_QUANTIZATION) if self._is_plain else set()
        if "tokenizer_config.json" in self.files:
            stale.update(filter(side_files.is_of_tokenizer, present))
        return present & self.files.keys(), (present & stale) - self.files.keys()

    def plan(self, options: SaveOptions) -> SavePlan:
        """An alias that the config does not tie is written in full: a loader would make it up."""
        checkpoint, edit = self.checkpoint, self.edit
        contents = contents_of(checkpoint)
        aliases = find_aliases(contents.table, options.dedup)
        apart = [
            n for n, (to, view) in aliases.items() if view or not (edit and edit.is_tied(n, to))
        ]
        metadata = checkpoint.metadata if options.metadata is None else options.metadata
        options = options._replace(metadata={**TORCH_METADATA, **metadata})
        # Without its tree, whose plain values may be a run's arguments.
        tensors = arrays.of_table(_untied(contents.table, apart)).reading(contents)
        return plan(Checkpoint(tensors), options)

    def save(self, target: Location, folder: Location, options: SaveOptions) -> SaveResult:
        """Write the weights to `target`, and the other files into `folder`."""
        planned, config = self.plan(options), folder.child(side_files.CONFIG)
        (old, stale), is_aside = self.replaced_in(folder), False
        new = {
            name: source
            for name, source in self.files.items()
            if name not in old or not _holds(folder.child(name), source)
        }

        def set_aside() -> None:
            # From here until the new config is written, the folder has none: never a wrong one.
            nonlocal is_aside
            if (
                side_files.CONFIG in new
                and side_files.CONFIG in old
                and not folder.commits_at_once()
            ):
                is_aside = True
                config.move(folder.child(_ASIDE), options.durable is not False)

        try:
            result = write(planned, target, options, set_aside)
            for name in sorted(stale):
                folder.child(name).remove()
            for name in sorted(new, key=lambda name: name == side_files.CONFIG):
                if "/" in name:
                    folder.child(name).parent().make_folder()
                durable = name in old if options.durable is None else options.durable
                with folder.child(name).replacing(durable) as sink:
                    sink.reserve(new[name].size)
                    transfer(Table.of_tensors({name: _bytes_of(new[name])}), IntoSink(sink, 0))
        except BaseException as error:
            if is_aside:
                add_note(
                    error, f"The old config.json is now {_ASIDE}, as it may not fit the weights."
                )
            raise
        if is_aside:
            folder.child(_ASIDE).remove()
        names = [str(folder.child(name)) for name in self.files]
        size = result.nbytes + sum([source.size for source in self.files.values()])
        return SaveResult([*names, *result.files], size, result.aliases)


def _untied(table: Table, names: list[str]) -> Table:
    return changed(table, {name: Untied(table[name].tensor) for name in names})


def _config(folder: Location, name: str) -> dict[str, Any]:
    return read_config(folder.child(name), name) or {}


def _bytes_of(source: Source) -> Tensor:
    return Stored(source, 0, Spec(U8, (source.size,)))


def _holds(file: Location, source: Source) -> bool:
    there = file.open("copy", keep_open=False)
    return there.identity() == source.identity() or are_equal(_bytes_of(there), _bytes_of(source))
