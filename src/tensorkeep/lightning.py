"""PyTorch Lightning's checkpoints as safetensors files, with no pickle."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ._core.checkpoint import contents_of
from ._core.errors import UnsupportedError
from ._core.messages import quoted
from ._core.reader.opener import PathOrURL, open
from ._core.storage.locating import locate
from ._core.writer.save import save
from ._state import type_notes
from ._state.recording import taken_apart
from ._state.restore.api import Request, fill
from ._state.restore.matching import Plan
from ._state.restore.parts import Part, walk
from ._state.restore.saved import Saved
from ._state.restore.saved_parts import AsSaved

__all__ = ["TensorkeepIO", "load_from_checkpoint"]

_Module = TypeVar("_Module")
_HYPER, _HYPER_TYPE, _OMEGA = "hyper_parameters", "hparams_type", "omegaconf"


def _package() -> str:
    """Lightning is published under two names, whose classes differ. The one in use counts."""
    names = ("lightning", "pytorch_lightning")
    found = [n for n in names if n in sys.modules] or list(filter(importlib.util.find_spec, names))
    if not found:
        raise ImportError("tensorkeep.lightning needs the package lightning. Install that first.")
    return "lightning.pytorch" if found[0] == "lightning" else found[0]


if TYPE_CHECKING:
    _Base = object
else:
    _Base = importlib.import_module(f"{_package()}.plugins").CheckpointIO


class TensorkeepIO(_Base):
    """A plugin that makes a `Trainer` save with tensorkeep: `Trainer(plugins=TensorkeepIO())`.

    Each checkpoint is one safetensors file with checksums, which is synced before an older one is
    deleted. It also reads the `.ckpt` files that `torch.save` wrote, and runs no code of theirs.
    """

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: PathOrURL,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Lightning calls this to write a checkpoint."""
        if _OMEGA in getattr(checkpoint.get(_HYPER_TYPE), "__module__", ""):
            hyper = sys.modules[_OMEGA].OmegaConf.to_container(checkpoint[_HYPER])
            checkpoint = {**checkpoint, _HYPER: hyper, _HYPER_TYPE: _OMEGA}
        tensors = taken_apart(checkpoint)
        for lost in _lost_types(tensors.types):
            if not _is_hyper(lost):  # so say it now, and not when the run must resume
                raise TypeError(
                    f"The checkpoint holds a {quoted(tensors.types[lost])} at {quoted(lost)}, "
                    "which a resume could not give back. Have its state_dict give tensors and "
                    "plain values."
                )
        locate(path, storage_options).parent().make_folder()
        save(tensors, path, checksums=True, durable=True, storage_options=storage_options)

    def load_checkpoint(
        self, path: PathOrURL, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Lightning calls this to read a checkpoint. Its tensors are in main memory."""
        return _load(path)[0]

    def remove_checkpoint(self, path: PathOrURL) -> None:
        """Lightning calls this to delete a checkpoint."""
        locate(path).remove()


def _is_hyper(path: str) -> bool:
    return path.partition(".")[0].endswith(_HYPER)


def _lost_types(types: Mapping[str, str]) -> list[str]:
    return [path for path, note in types.items() if type_notes.is_lost(note)]


def _load(path: PathOrURL) -> tuple[dict[str, Any], dict[str, str]]:
    """What `torch.load` would give; and the class of each hyperparameter that is plain now."""
    saved = Saved(contents_of(open(path, mode="copy")))
    if type(saved.root) is not dict:
        raise UnsupportedError(f"{locate(path).label} is not a checkpoint of Lightning's.")
    # Only `load_from_checkpoint` uses the hyperparameters, and it asks for those that changed
    # class.
    changed = {p: saved.notes.types.pop(p) for p in _lost_types(saved.notes.types) if _is_hyper(p)}
    root = AsSaved(saved, Part, is_torch=True).match(None, saved.root, None)  # type: ignore[arg-type]
    parts = [part for part, _ in walk(root)]
    for finding in (finding for part in parts for finding in part.findings):
        if finding.kind != "loaded":
            raise UnsupportedError(
                f"In {locate(path).label}, {quoted(finding.name)} {finding.why}. If you trust the "
                "file, load it once without this plugin."
            )
    checkpoint: dict[str, Any] = fill(Plan(root, parts, []), saved, Request(False))[0]
    if (versions := saved.notes.versions.get("state_dict")) is not None:
        state = checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
        names = {key.rsplit(".", n)[0] for key in state for n in range(1, key.count(".") + 1)}
        state._metadata = {n: {"version": 1} for n in {"", *names}} | versions  # type: ignore[attr-defined]
    if checkpoint.get(_HYPER_TYPE) == _OMEGA:
        import omegaconf

        checkpoint[_HYPER] = omegaconf.OmegaConf.create(checkpoint[_HYPER])
        checkpoint[_HYPER_TYPE] = type(checkpoint[_HYPER])
    return checkpoint, changed


def load_from_checkpoint(cls: type[_Module], path: PathOrURL, **init_arguments: Any) -> _Module:
    """Make a module from a checkpoint, as `cls.load_from_checkpoint` does for `torch.save`'s files.

    Lightning's own method ignores plugins, and so cannot read what `TensorkeepIO` wrote.

    Parameters
    ----------
    cls : type
        A subclass of `LightningModule` or `LightningDataModule`.
    path : path or URL
        A checkpoint of either kind.
    **init_arguments
        Arguments for `cls`, in place of the saved hyperparameters. `strict` is for the weights.

    Returns
    -------
    LightningModule or LightningDataModule
        A module's weights are in main memory.

    Raises
    ------
    UnsupportedError
        If the file holds an object that only its own code could rebuild, or a hyperparameter was
        of a class such as an enum or a dataclass and is not among `init_arguments`.
    """
    base = next(
        parent for parent in reversed(cls.__mro__) if parent.__name__.startswith("Lightning")
    )
    saving = importlib.import_module(f"{base.__module__.partition('.core.')[0]}.core.saving")
    checkpoint, changed = _load(path)
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY  # type: ignore[attr-defined]
    whole = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)  # type: ignore[attr-defined]
    for name, kind in changed.items():
        top, _, argument = name.partition(".")
        if (
            top == key
            and argument
            and init_arguments.keys().isdisjoint({argument.partition(".")[0], whole})
        ):
            raise UnsupportedError(
                f"The hyperparameter {quoted(argument)} was a {quoted(kind)}, and a file never "
                f"says what to import. Pass {argument.partition('.')[0]}= yourself."
            )
    checkpoint = saving._pl_migrate_checkpoint(checkpoint)
    saved = checkpoint.setdefault(key, {})
    saved.pop("_instantiator", None)
    saved.update({name: value for name, value in init_arguments.items() if name != "strict"})
    # Lightning would import and call what a file gives for this, under any of several keys.
    module: _Module = saving._load_state(cls, checkpoint, **init_arguments, _instantiator=None)
    return module
