"""`adapters.quantize`."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from ..._core.checkpoint import Checkpoint, contents_of, options_of
from ..._core.concurrency import capped
from ..._core.messages import advice, listed, quoted
from ..._core.quantized import signs
from ..._core.quantized.dequantize import CARRIED, quantization_beside
from ..._core.storage.configs import read_config
from ..._core.tensor.base import Tensor, readable
from ..._core.tensor.contents import Contents, Origin
from ..._core.tensor.table import Entry, Pattern, Table, Where
from ..._core.transform.choice import choose, chosen, compiled
from .. import live
from . import choosing, schemes
from .schemes import SCHEMES, Scheme

_ONLY_LINEAR = "Only Linear layers and experts can be, and not GPT-2's Conv1D layers or embeddings."


def quantize(
    scheme: str,
    *,
    where: Where = None,
    exclude: Pattern | Iterable[Pattern] | None = None,
    group_size: int | None = None,
) -> Callable[[Checkpoint[Any]], Checkpoint[Any]]:
    """Make an adapter that quantises weights with no data, in the layout of compressed-tensors.

    By default it takes the Linear layers and the experts, less the head, routers and a vision
    tower. transformers is asked which those are, so that needs the extra `transformers`, and a
    config.json beside the source. What stays plain goes to the logger "tensorkeep", with why.

    The result has its config in the metadata key "quantization_config". `save_pretrained` moves
    that into config.json, and `dequantize` reads it. It is lazy, except that "nvfp4" reads every
    weight at once, for its global scales.

    Parameters
    ----------
    scheme : {"fp8", "fp8-block", "int4", "mxfp4", "nvfp4"}
        "fp8" has a scale for each row, and "fp8-block" one for each 128 by 128 values.
    where : str or callable, optional
        Which weights to take instead: a pattern, or a function `(name, info) -> bool`. Only
        matrices whose names end with ".weight" count. It is required where transformers cannot be
        asked.
    exclude : str or list of str, optional
        Patterns for weights that stay plain.
    group_size : int, optional
        For "int4": how many inputs share a scale. It is a multiple of 8, and 128 by default. A
        layer that the group does not divide stays plain.

    Returns
    -------
    callable
        An adapter for `Checkpoint.adapt`.

    Raises
    ------
    ValueError
        When it is applied, if the source is quantised, a pattern matches nothing, or the group
        does not divide most layers. When it is read, if a weight is not finite.
    UnsupportedError
        If transformers is known to misread this scheme for this model.

    Examples
    --------
    >>> ckpt = tk.open({"fc.weight": np.ones((2, 8), "float32")})
    >>> small = ckpt.adapt(tk.adapters.quantize("fp8", where="fc"))
    >>> list(small), small.dequantize("float16")["fc.weight"][0, :2].tolist()
    (['fc.weight', 'fc.weight_scale'], [1.0, 1.0])
    """
    request = Request.of(scheme, where, exclude, group_size)

    def adapter(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
        result = request.apply(checkpoint)
        for why, names in result.plain.items():
            logging.getLogger("tensorkeep").info("Left plain, since %s: %s", why, names)
        return result.checkpoint

    return adapter


class Quantized(NamedTuple):
    checkpoint: Checkpoint[Any]
    names: list[str]
    plain: dict[str, list[str]]  # the layers that were left, by the reason


@dataclass
class Request:
    scheme: Scheme
    where: Where
    exclude: list[Pattern]

    @staticmethod
    def of(name: str, where: Where, exclude: Any, group_size: int | None) -> Request:
        if name not in SCHEMES:
            raise ValueError(f"The scheme must be one of {listed(SCHEMES)}, not {quoted(name)}.")
        scheme = SCHEMES[name]
        if group_size is not None and group_size != scheme.group:
            if name != "int4" or type(group_size) is not int or group_size < 8 or group_size % 8:
                raise ValueError(
                    f"Only int4 takes a group size, which is a multiple of 8, and this is {name} "
                    f"with {quoted(group_size)}."
                )
            scheme = scheme._replace(group=group_size)
        patterns = exclude if isinstance(exclude, (list, tuple, set)) else [exclude]
        return Request(scheme, where, [compiled(p) for p in patterns if p is not None])

    def apply(self, checkpoint: Checkpoint[Any]) -> Quantized:
        source = contents_of(checkpoint)
        _refuse_if_quantized(source)
        settings = read_config(source.file, "config.json") or {}
        plain_model, model = self._models(settings)
        table, splits, known = source.table, {}, {}
        if plain_model and model:
            splits = choosing.split_experts(table, plain_model, model)
            table = _split(table, splits)
            known = _known_names(table, model)
        names, plain = self._chosen(table, model, known)
        weights = {name: readable(table[name].tensor) for name in names}
        modules = [name.removesuffix(".weight") for name in names]
        config = schemes.config_of(self.scheme, [w.shape for w in weights.values()], modules)
        if model:
            shapes = {known.get(name, name): shape for name, shape in table.shapes().items()}
            config = choosing.for_loader(config, model, shapes, {known[name] for name in names})
        with capped(options_of(checkpoint).threads):
            peaks = schemes.peaks_of(weights) if self.scheme.kind == "nvfp4" else {}
        arguments = (
            splits,
            self.scheme,
            {name: peaks.get(name) for name in names},
            json.dumps(config),
        )
        result = _quantized(source, *arguments)
        return Quantized(Checkpoint(result, options_of(checkpoint)), names, plain)

    def _models(self, settings: dict[str, Any]) -> tuple[live.Built | None, live.Built | None]:
        """The model as it is built while plain, and once quantised."""
        marked = {"quantization_config": {"quant_method": "compressed-tensors"}}
        try:
            plain = next(live.models({k: v for k, v in settings.items() if k not in marked}, {}))
            return plain, next(live.models(settings | marked, {}))
        except live.UnknownModelError as error:
            if self.where is None:
                raise ValueError(
                    f"Only transformers can say which layers to quantise. To ask it, {error}. Or "
                    + advice("name them with where=.", "name them with where= in Python.")
                ) from None
            return None, None

    def _chosen(
        self, table: Table, model: live.Built | None, known: dict[str, str]
    ) -> tuple[list[str], dict[str, list[str]]]:
        shapes = table.shapes()
        matrices = [
            n for n, s in shapes.items() if len(s) == 2 and all(s) and n.endswith(".weight")
        ]
        layers = {name: choosing.Layer(name) for name in matrices}
        if model:
            is_packed = self.scheme.kind != "fp8"
            found = choosing.layers_of(model, {known[n]: shapes[n] for n in known}, is_packed)
            layers = {name: found[known[name]] for name in known if known[name] in found}
        excluded = {
            n for pattern in self.exclude for n in chosen(table, choose(table, pattern, True))
        }
        if self.where is not None:
            asked = set(chosen(table, choose(table, self.where, True))).intersection(matrices)
            if odd := sorted(n for n in asked - excluded if n not in layers or layers[n].refusal):
                raise ValueError(
                    f"transformers cannot load {listed(odd, 3)} quantised. Only the untied weights "
                    "of Linear layers and experts can be. Narrow where=, or pass exclude=."
                )
            layers = {
                name: layers[name]._replace(reluctance="") for name in layers if name in asked
            }
        names, plain, group = list[str](), dict[str, list[str]](), self.scheme.group or 1
        ragged = f"a group of {group} does not divide its inputs"
        for name, layer in layers.items():
            why = "it was excluded" if name in excluded else layer.refusal or layer.reluctance
            if not why and table[name].tensor.spec.element.code not in ("BF16", "F16", "F32"):
                why = "it is not float16, bfloat16 or float32"
            why = why or (ragged if shapes[name][1] % group else "")
            (plain.setdefault(why, []) if why else names).append(name)
        if len(plain.get(ragged, ())) > len(names):
            raise _no_fit(self.scheme, [shapes[name][1] for name in [*names, *plain[ragged]]])
        if not names:
            reasons = "".join(f" {listed(left, 2)}: {why}." for why, left in plain.items())
            if all(layer.reluctance for layer in layers.values()):
                reasons = f" {_ONLY_LINEAR}{reasons}"
            raise ValueError(f"There is nothing to quantise.{reasons}")
        return names, plain


def _split(table: Table, splits: dict[str, dict[str, Tensor]]) -> Table:
    changes = {}
    for old, parts in splits.items():
        parents = [name.rpartition(".")[0] for name in (old, table[old].source_name)]
        changes[old] = [
            (n, Entry(part, parents[1] + n.removeprefix(parents[0]))) for n, part in parts.items()
        ]
    return table.replace(changes)


def _known_names(table: Table, model: live.Built) -> dict[str, str]:
    """The name that the source's config has for each tensor, whose layer may have moved since."""
    shapes, sources = table.shapes(), dict(zip(table, table.source_names, strict=True))
    steps = model.described({sources[name]: shapes[name] for name in table}).conversions
    known = {name for step in steps for group in step.stored for name in group}
    return {name: source if source in known else name for name, source in sources.items()}


def _refuse_if_quantized(source: Contents) -> None:
    is_said = not source.is_dequantized and quantization_beside(source.file)
    if signs.companions(source.table) or CARRIED in source.metadata or is_said:
        raise ValueError(
            "These weights are quantised already. Quantising them again loses most of any update "
            "that was merged since, so start from the plain base. If there is none: "
            + signs.way_out()
        )


def _no_fit(scheme: Scheme, widths: list[int]) -> ValueError:
    size = gcd(128, *widths)
    way_out = "Use fp8."
    if size % 8 == 0:
        way_out = "Use " + advice(f"int4 with group_size={size}.", f"--quantize int4:{size}.")
    return ValueError(
        f"A group of {scheme.group} does not divide the inputs of most layers, which number "
        f"{listed(sorted(set(widths)), 4)}. {way_out}"
    )


def _quantized(
    source: Contents, splits: Any, scheme: Scheme, peaks: dict[str, float | None], config: str
) -> Contents:
    """`peaks` has the names to quantise."""
    table, changes = _split(source.table, splits), {}
    for name, peak in peaks.items():
        entry = table[name]
        tensors = schemes.stored(scheme, name, entry.tensor, peak)
        changes[name] = [(new, entry.holding(tensor)) for new, tensor in tensors.items()]
    origin = Origin(_quantized, (splits, scheme, peaks, config), [source])
    result = source.derive(table.replace(changes), origin)
    result.metadata = {**source.metadata, CARRIED: config}
    return result
