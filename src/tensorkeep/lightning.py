"""PyTorch Lightning's checkpoints as safetensors files, with no pickle."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep.checkpoint import contents_of
from tensorkeep.errors import UnsupportedError, quoted
from tensorkeep.read.opener import PathOrURL, open
from tensorkeep.read.pytorch.objects import Placeholder
from tensorkeep.storage.locating import locate
from tensorkeep.tree.files import save_tree
from tensorkeep.tree.filling import Filling
from tensorkeep.tree.matching import Matcher
from tensorkeep.tree.stateful import Whole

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
        locate(path, storage_options).parent().make_folder()
        save_tree(checkpoint, path, checksums=True, durable=True, storage_options=storage_options)

    def load_checkpoint(
        self, path: PathOrURL, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Lightning calls this to read a checkpoint. Its tensors are in main memory."""
        return _load(path)

    def remove_checkpoint(self, path: PathOrURL) -> None:
        """Lightning calls this to delete a checkpoint."""
        locate(path).remove()


def _load(path: PathOrURL) -> dict[str, Any]:
    """What `torch.load` would give."""
    matcher = Matcher(contents_of(open(path, mode="copy")), True)
    if type(matcher.root) is not dict or "state_dict" not in matcher.root:
        raise UnsupportedError(f"{locate(path).label} is not a checkpoint of Lightning's.")
    for name, value in matcher.values.items():
        if isinstance(value, Placeholder):
            raise UnsupportedError(
                f"{locate(path).label} holds a {quoted(value.name)} at {quoted(name)}, which only "
                "its own code can rebuild. If you trust the file, load it once without this plugin."
            )
    whole, filling = Whole(None, {}, matcher, True), Filling(None)
    whole.match()
    whole.plan(filling)
    checkpoint: dict[str, Any] = whole.value(filling.run())
    if (versions := matcher.notes.versions.get("state_dict")) is not None:
        state = checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
        names = {key.rsplit(".", n)[0] for key in state for n in range(1, key.count(".") + 1)}
        state._metadata = {n: {"version": 1} for n in {"", *names}} | versions  # type: ignore[attr-defined]
    if checkpoint.get(_HYPER_TYPE) == _OMEGA:
        import omegaconf

        checkpoint[_HYPER] = omegaconf.OmegaConf.create(checkpoint[_HYPER])
        checkpoint[_HYPER_TYPE] = type(checkpoint[_HYPER])
    return checkpoint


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
        If the file holds an object that only its own code could rebuild.
    """
    base = next(own for own in reversed(cls.__mro__) if own.__name__.startswith("Lightning"))
    saving = importlib.import_module(f"{base.__module__.partition('.core.')[0]}.core.saving")
    checkpoint = saving._pl_migrate_checkpoint(_load(path))
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})  # type: ignore[attr-defined]
    saved.pop("_instantiator", None)
    saved.update({name: value for name, value in init_arguments.items() if name != "strict"})
    # Lightning would import and call what a file gives for this, under any of several keys.
    module: _Module = saving._load_state(cls, checkpoint, **init_arguments, _instantiator=None)
    return module
