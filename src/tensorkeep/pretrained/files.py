"""Chooses the files of a model's folder other than the weights, such as the tokenizer's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from tensorkeep import threads
from tensorkeep.lora.files import CONFIG_FILE as ADAPTER_CONFIG
from tensorkeep.read.folder import is_index
from tensorkeep.storage.location import Location
from tensorkeep.storage.source import Source

CONFIG = "config.json"
OF_QUANTIZATION = ("quantize_config.json", "quantization_config.json", "hf_quant_config.json")

_WANTED = re.compile(r"[^.].*\.(json|txt|md|model|jinja|tiktoken|spm|codes|py)|(LICENSE|NOTICE).*")
_OF_THE_RUN = re.compile(r"trainer_state\.json|adapter_config\.json")
_OF_THE_ADAPTER = re.compile(r"(adapter_.*|config|\w+_results)\.json|.*\.md|(LICENSE|NOTICE).*")
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|tekken)\.json|merges\.txt"
    rf"|vocab\.(json|txt)|.*\.(model|tiktoken|spm|codes)|chat_template\.jinja|{_TEMPLATES}/.*"
)
# A web server lists no folder, so it is asked for these.
_USUAL = f"""{CONFIG} {ADAPTER_CONFIG} generation_config.json tokenizer.json tokenizer_config.json
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt tokenizer.model
    spiece.model sentencepiece.bpe.model tekken.json chat_template.jinja chat_template.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json normalizer.json
    README.md LICENSE {" ".join(OF_QUANTIZATION)}"""


def is_of_tokenizer(name: str) -> bool:
    return _TOKENIZER.fullmatch(name) is not None


def is_on_the_web(folder: Location) -> bool:
    return folder.path.startswith(("http://", "https://"))


def names_in(folder: Location) -> list[str]:
    names = _USUAL.split() if is_on_the_web(folder) else sorted(folder.names())
    if _TEMPLATES in names:
        names += [f"{_TEMPLATES}/{name}" for name in sorted(folder.child(_TEMPLATES).names())]
    return [name for name in names if _WANTED.fullmatch(name) and not is_index(name)]


def _opened(folder: Location) -> dict[str, Source]:
    def attempt(name: str) -> Source | None:
        # Buckets behind a web server answer 403 for what is not there.
        absent = (FileNotFoundError, PermissionError) if is_on_the_web(folder) else ()
        with suppress(IsADirectoryError, *absent):
            return folder.child(name).open("copy", keep_open=False)
        return None

    names = names_in(folder)
    sources = threads.gather(attempt, names, threads.for_requests(folder.needs))
    return {name: source for name, source in zip(names, sources, strict=True) if source}


def chosen(folders: Sequence[Location], is_adapter: bool) -> dict[str, Source]:
    """The base's files, with those of each later folder over them. `is_adapter` is the result's."""
    files: dict[str, Source] = {}
    for number, folder in enumerate(folders):
        own = _opened(folder)
        kept = {name for name in own if not _OF_THE_RUN.fullmatch(name)}
        if number:
            kept = {name for name in kept if not _OF_THE_ADAPTER.fullmatch(name)}
        if is_adapter:
            kept |= own.keys() & {ADAPTER_CONFIG}
        # A tokenizer is one set: the base's chat_template.jinja would override a later template.
        if kept & {"tokenizer.json", "tokenizer_config.json"}:
            files = {name: source for name, source in files.items() if not is_of_tokenizer(name)}
        files |= {name: source for name, source in own.items() if name in kept}
    return files
