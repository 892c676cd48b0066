"""Chooses the files of a model's folder other than the weights, such as the tokenizer's.

A folder that a model was trained in holds scripts, logs and keys too. So files are chosen by their
exact names: those that transformers, diffusers, sentence-transformers, timm and peft read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from ..._core import crew
from ..._core.concurrency import request_threads
from ..._core.errors import FormatError
from ..._core.header import index, limits
from ..._core.messages import advice, listed, quoted
from ..._core.reader.folder import is_index
from ..._core.storage.configs import parse_config, parse_json
from ..._core.storage.location import Location
from ..._core.storage.source import Source
from ..lora.parts import CONFIG_FILE

ADAPTER_CONFIG = CONFIG_FILE
CONFIG = "config.json"
OF_QUANTIZATION = ("quantize_config.json", "quantization_config.json", "hf_quant_config.json")
_TEMPLATES = "additional_chat_templates"
_OF_TOKENIZER = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json
    vocab.txt merges.txt tokenizer.model spiece.model sentencepiece.bpe.model sentencepiece.model
    spm.model spm_char.model tiktoken.model qwen.tiktoken tekken.json bpe.codes dict.txt source.spm
    target.spm target_vocab.json vocab-src.json vocab-tgt.json entity_vocab.json word_shape.json
    word_pronunciation.json prophetnet.tokenizer emoji.json byte_maps.json chat_template.jinja
""".split()  # noqa: SIM905
OF_MODEL = f"""
    {CONFIG} generation_config.json chat_template.json preprocessor_config.json normalizer.json
    processor_config.json video_preprocessor_config.json audio_tokenizer_config.json modules.json
    sentence_bert_config.json config_sentence_transformers.json scheduler_config.json
    model_index.json {" ".join(OF_QUANTIZATION)}
""".split()
_PAPERS = re.compile(r"README\.md|(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([-_][\w-]*)?(\.md|\.txt)?")
# A web server lists no folder, so it is asked for these.
_USUAL = [*OF_MODEL, *_OF_TOKENIZER, ADAPTER_CONFIG, "README.md", "LICENSE"]
_MAY_NAME_CODE = re.compile(r"(\w+_)?config\.json")
# How transformers finds the files that a module of remote code needs.
_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def is_of_tokenizer(name: str) -> bool:
    return name in _OF_TOKENIZER or (name.startswith(f"{_TEMPLATES}/") and name.endswith(".jinja"))


def is_read(name: str) -> bool:
    return name in OF_MODEL or is_of_tokenizer(name)


def is_on_the_web(folder: Location) -> bool:
    return folder.path.startswith(("http://", "https://"))


def names_in(folder: Location) -> list[str]:
    names = list(_USUAL) if is_on_the_web(folder) else sorted(folder.names())
    if _TEMPLATES in names:
        names.remove(_TEMPLATES)
        names += [f"{_TEMPLATES}/{name}" for name in sorted(folder.child(_TEMPLATES).names())]
    return names


def _opened(folder: Location, names: Iterable[str]) -> dict[str, Source]:
    def attempt(name: str) -> Source | None:
        # Buckets behind a web server answer 403 for what is not there.
        absent = (FileNotFoundError, PermissionError) if is_on_the_web(folder) else ()
        with suppress(IsADirectoryError, *absent):
            return folder.child(name).open("copy", keep_open=False)
        return None

    names = list(names)
    sources = crew.gather(attempt, names, request_threads(folder.needs))
    return {name: source for name, source in zip(names, sources, strict=True) if source}


def _is_wanted(name: str, is_base: bool, is_adapter: bool) -> bool:
    """A later folder is an adapter's, whose config and model card are not the result's."""
    if name == ADAPTER_CONFIG:
        return is_adapter
    if name == CONFIG or _PAPERS.fullmatch(name):
        return is_base
    return is_read(name)


def _of_modules(listing: Source, folder: Location) -> dict[str, Source]:
    """The files in the subfolders that sentence-transformers lists, with their own weights."""
    modules = parse_json(listing)
    paths = [m.get("path") for m in modules if type(m) is dict] if type(modules) is list else []
    files: dict[str, Source] = {}
    for path in filter(None, paths):
        if type(path) is not str or index.inside(path) != path:
            raise FormatError(f"{listing.label} names {quoted(path)}, which is no subfolder.")
        names = []
        with suppress(FileNotFoundError):  # a module with no state may have no folder
            names = names_in(folder.child(path))
        weights = [n for n in _MODULE_WEIGHTS if n in names or is_on_the_web(folder)][:1]
        wanted = [n for n in names if is_read(n) or n.endswith("_config.json")] + weights
        files |= _opened(folder, [f"{path}/{name}" for name in wanted])
    return files


def _code_for(
    configs: Mapping[str, Source], folder: Location, names: list[str]
) -> dict[str, Source]:
    """The modules that the configs' `auto_map` names, and those that they import. None is run."""
    wanted = set()
    for name, source in configs.items():
        if _MAY_NAME_CODE.fullmatch(name) and source.size <= limits.CONFIG_BYTES:
            data = source.read(0, source.size)
            if b'"auto_map"' in data:
                classes = json.dumps(parse_config(source).get("auto_map"))
                wanted.update(re.findall(r'"(\w+)\.\w+"', classes))
    code: dict[str, Source] = {}
    while wanted:
        files = [f"{module}.py" for module in sorted(wanted)]
        found = _opened(folder, [name for name in files if name in names or is_on_the_web(folder)])
        code |= found
        texts = [
            s.read(0, min(s.size, limits.CONFIG_BYTES)).decode("latin1") for s in found.values()
        ]
        imported = {a or b for text in texts for a, b in _IMPORT.findall(text)}
        wanted = {module for module in imported if f"{module}.py" not in code}
    return code


def chosen(
    folders: Sequence[Location], is_adapter: bool, also: Sequence[str]
) -> tuple[dict[str, Source], list[str]]:
    """The base's files, with those of each later folder over them; and the names that are left.

    `is_adapter` says what the result is.
    """
    files: dict[str, Source] = {}
    seen: set[str] = set()
    for number, folder in enumerate(folders):
        names = names_in(folder)
        if is_on_the_web(folder):
            names += [glob for glob in also if index.inside(glob) == glob and "*" not in glob]
        # Never the old weights, whatever a glob says: they would shadow or replace the new.
        names = [
            n for n in names if not (n.endswith(_WEIGHTS) and "model" in n) and not is_index(n)
        ]
        extra = [name for name in names if any(_matches(name, glob) for glob in also)]
        wanted = _opened(folder, [n for n in names if _is_wanted(n, not number, is_adapter)])
        wanted |= _code_for(wanted, folder, names) | _opened(folder, extra)
        if "modules.json" in wanted:
            wanted |= _of_modules(wanted["modules.json"], folder)
        # A tokenizer is one set: the base's chat_template.jinja would override a later template.
        if wanted.keys() & {"tokenizer.json", "tokenizer_config.json"}:
            files = {name: source for name, source in files.items() if not is_of_tokenizer(name)}
        files |= wanted
        seen.update(() if is_on_the_web(folder) else names)
    for glob in also:
        if not any(_matches(name, glob) for name in files):
            raise ValueError(
                f"{advice('also=', '--also ')}{quoted(glob)} matches no file that can be carried. "
                f"The others are {listed(sorted(seen - files.keys()))}."
            )
    carried = {*files, *[name.partition("/")[0] for name in files]}
    return files, sorted(name for name in seen - carried if not name.startswith("."))


def _matches(name: str, glob: str) -> bool:
    """As in a shell, a hidden file is matched only by a glob that begins with a dot."""
    return fnmatchcase(name, glob) and name.startswith(".") == glob.startswith(".")
