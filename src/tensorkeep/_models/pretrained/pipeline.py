"""A diffusers pipeline: model_index.json, and a subfolder for each part that it names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from ..._core.header import index
from ..._core.messages import listed
from ..._core.storage.configs import parse_config
from ..._core.storage.location import Location
from ..._core.writer.options import SaveOptions
from ..._core.writer.writing import SaveResult
from . import committing, side_files
from .folder import ModelFolder

INDEX = "model_index.json"
# The start of a LoRA's names -> the parts that it may be for, the likeliest first.
_OWNERS = {
    r"lora_unet_|diffusion_model\.": ("unet", "transformer"),
    r"lora_te1?_": ("text_encoder",),
    r"lora_te2_": ("text_encoder_2",),
    r"lora_te3_": ("text_encoder_3",),
}


def parts_of(folder: Location) -> dict[str, list[str]]:
    """The files of each part. It is empty unless the folder is a pipeline."""
    names: list[str] = []
    with suppress(OSError):  # opening it as a checkpoint will say what is wrong
        names = [] if side_files.is_on_the_web(folder) else folder.names()
    if INDEX not in names or side_files.CONFIG in names:
        return {}
    fields = parse_config(folder.child(INDEX).open("copy"))
    parts = [n for n, kind in fields.items() if type(kind) is list and kind[:1] not in ([], [None])]
    if absent := [name for name in parts if name not in names or index.inside(name) != name]:
        raise FileNotFoundError(
            f"{folder.label} lacks the parts {listed(absent)}, which {INDEX} names. Download them, "
            "or open one part by itself."
        )
    return {name: folder.child(name).names() for name in parts}


def models_among(parts: Mapping[str, list[str]]) -> list[str]:
    """The parts that have weights. A scheduler or a tokenizer has a config of another name."""
    return [name for name, files in parts.items() if side_files.CONFIG in files]


def shared_out(names: Iterable[str], parts: Collection[str]) -> dict[str, set[str]]:
    """The names of a LoRA's tensors, by the part that each is for."""
    shares: dict[str, set[str]] = {}
    for name in names:
        owners = [part for start, some in _OWNERS.items() if re.match(start, name) for part in some]
        owner = next((part for part in [*owners, name.partition(".")[0]] if part in parts), "")
        shares.setdefault(owner, set()).add(name)
    if "" in shares:
        raise ValueError(
            f"The adapter's {listed(sorted(shares['']), 3)} do not say which of {listed(parts)} "
            "they are for. Convert that part's folder by itself."
        )
    return shares


class Pipeline:
    """`models` has the new weights of each part that has any."""

    def __init__(
        self, base: Location, models: Mapping[str, ModelFolder], also: Sequence[str]
    ) -> None:
        self.models = models
        self.files, self.left = side_files.chosen([base], False, also)
        parts = parts_of(base)
        self.left = [name for name in self.left if name not in parts]
        for part in parts:
            if part in models:
                left = models[part].left
            else:
                files, left = side_files.chosen([base.child(part)], False, ())
                self.files |= {f"{part}/{name}": source for name, source in files.items()}
            self.left += [f"{part}/{name}" for name in left]

    def replaced_in(self, folder: Location) -> tuple[set[str], set[str]]:
        present = committing.present_in(folder, self.files)
        overwritten = present & self.files.keys()
        inside = [name.rpartition("/") for name in present - overwritten if "/" in name]
        stale = {"".join(path) for path in inside if side_files.is_read(path[2])}
        for part, model in self.models.items():
            overwritten |= {
                f"{part}/{n}" for names in model.replaced_in(folder.child(part)) for n in names
            }
        return overwritten, stale

    def _options(self, part: str, options: SaveOptions) -> SaveOptions:
        return options._replace(stem=self.models[part].stem)

    def plan(self, options: SaveOptions) -> None:
        for part, model in self.models.items():
            model.plan(self._options(part, options))

    def save(self, folder: Location, options: SaveOptions) -> SaveResult:
        self.plan(options)
        if folder.commits_at_once():
            obsolete = self.replaced_in(folder)[1]
            for part, model in self.models.items():
                names = model.obsolete_in(folder.child(part), self._options(part, options))
                obsolete |= {f"{part}/{name}" for name in names}
            return committing.at_once(folder, lambda at: self.save(at, options), obsolete)

        def write_parts(before_commit: Callable[[], object]) -> SaveResult:
            before_commit()
            results = [
                model.save(folder.child(part), self._options(part, options))
                for part, model in self.models.items()
            ]
            files = [file for result in results for file in result.files]
            return SaveResult(files, sum([result.nbytes for result in results]), {})

        unit = committing.Unit(folder, self.files, INDEX, [], options.durable)
        return unit.commit(write_parts, lambda: self.replaced_in(folder)[1])
