"""`--copy-files`: the config and tokenizer of a model's folder, made true of the new weights."""

from __future__ import annotations

import json
import re
from typing import Any

from tensorkeep.format.dtypes import U8, Spec
from tensorkeep.read.folder import is_index
from tensorkeep.storage.beside import read_config
from tensorkeep.storage.location import Location
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.table import Table
from tensorkeep.tensor.transfer import transfer
from tensorkeep.write.emit import IntoSink

_WANTED = re.compile(r"[^.].*\.(json|txt|md|model|jinja|tiktoken|spm|codes|py)|(LICENSE|NOTICE).*")
_OF_THE_RUN = ("adapter_config.json", "trainer_state.json")
_OF_QUANTIZATION = ("quantize_config.json", "quantization_config.json", "hf_quant_config.json")
_CONFIG = "config.json"


class SideFiles:
    """`changes` are new values for keys of the config. `is_plain` takes its quantisation out."""

    def __init__(self, checkpoint: Location, changes: dict[str, Any], is_plain: bool) -> None:
        self._folder = checkpoint.parent()
        left_out = _OF_THE_RUN + (_OF_QUANTIZATION if is_plain else ())
        self.names = [
            name
            for name in sorted(self._folder.names())
            if _WANTED.fullmatch(name) and not is_index(name) and name not in left_out
        ]
        config = read_config(checkpoint, _CONFIG) or {}
        before = json.dumps(config)
        for part in (config, config.get("text_config")):
            if isinstance(part, dict):
                _change(part, changes, is_plain)
        self._config = None if json.dumps(config) == before else json.dumps(config, indent=2) + "\n"

    def copy_to(self, folder: Location) -> None:
        for name in self.names:
            old, new = self._folder.child(name), folder.child(name)
            if name == _CONFIG and self._config:
                with new.replacing(False) as sink:
                    sink.write(0, [self._config.encode()])
            elif old.path != new.path:
                _copy(old, new)


def _change(config: dict[str, Any], changes: dict[str, Any], is_plain: bool) -> None:
    for key in ("quantization_config", "quantization") if is_plain else ():
        config.pop(key, None)
    config.update(changes)
    if "torch_dtype" in config and "dtype" in changes:  # its name before transformers 4.56
        config["torch_dtype"] = changes["dtype"]


def _copy(old: Location, new: Location) -> None:
    try:
        source = old.open("copy", keep_open=False)
    except IsADirectoryError:
        return
    with new.replacing(False) as sink:
        whole = Stored(source, 0, Spec(U8, (source.size,)))
        transfer(Table.of_tensors({"": whole}), IntoSink(sink, 0))
