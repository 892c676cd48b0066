"""`adapters.lora`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..._core.checkpoint import Checkpoint, contents_of, options_of
from ..._core.errors import warn
from ..._core.reader.opener import Openable, open_plainly
from ..._core.storage.configs import read_config
from ..._core.tensor.contents import Contents, Origin
from ..._core.tensor.equality import are_equal
from ..._core.tensor.table import Rule, Table
from ..._core.transform.names import apply_rule
from ..conversion import LiveModel
from . import applying
from . import parts as lora_files


def lora(
    source: Openable, *, scale: float = 1.0, rename: Iterable[Rule] = ()
) -> Callable[[Checkpoint[Any]], Checkpoint[Any]]:
    """Make an adapter that merges a LoRA into the weights that it was trained on.

    It covers rsLoRA, rank and alpha patterns, DoRA, convolutions, embeddings, fused experts,
    trainable tokens, saved modules and task heads. The result computes what the live peft model
    does. So merging into one name of a tie unties it, with a warning.

    Each tensor is placed by its name. Where that fails, or a tied tensor is changed, transformers
    is asked how it loads the model. That needs the extra `transformers`, and a config.json beside
    the base. If it cannot be asked, and names alone might give another result, this raises.

    Parameters
    ----------
    source : source
        A folder of peft or mlx-lm, or a kohya or diffusers file.
    scale : float
        Multiplies the update, on top of the adapter's own alpha.
    rename : list of (pattern, replacement) or callable
        Rules as for `Checkpoint.rename`, which give the adapter's tensors the checkpoint's names.
        They see the name of the tensor that each part is for, such as "model.q_proj.weight", after
        the adapter's own rank and alpha patterns have been matched.

    Returns
    -------
    callable
        An adapter for `Checkpoint.adapt`.

    Raises
    ------
    UnsupportedError
        If it is another kind of adapter than LoRA, or presumes an altered base.
    ValueError
        When it is applied, if the base is quantised, or a tensor of the adapter has no place in it.
        The message lists those.

    Examples
    --------
    >>> factors = {"fc.lora_A.weight": np.ones((1, 2)), "fc.lora_B.weight": np.ones((1, 1))}
    >>> base = tk.open({"fc.weight": np.zeros((1, 2))})
    >>> base.adapt(tk.adapters.lora(factors, scale=0.5))["fc.weight"].tolist()
    [[0.5, 0.5]]
    """
    if not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale}.")
    contents = open_plainly(source, "lora")
    config = lora_files.config_beside(contents)
    targets = [update.target for update in lora_files.read(contents, config, {}).targets()]
    return partial(_with_lora, contents, config, _renamed(targets, rename), float(scale))


def _renamed(names: list[str], rules: Iterable[Rule]) -> dict[str, str]:
    """The new names. A pattern may be written for them with peft's prefix, or without."""
    rules = list(rules)
    if len(rules) == 2 and isinstance(rules[0], (str, re.Pattern)):
        raise TypeError("rename takes a list of rules. Write rename=[('old', 'new')].")
    new = names
    for rule in rules:
        has_prefix = isinstance(rule, (tuple, list)) and "base_model" in str(rule[:1])
        prefixed = [lora_files.PEFT + name for name in new] if has_prefix else new
        new = [name.removeprefix(lora_files.PEFT) for name in apply_rule(prefixed, rule)]
    return {old: name for old, name in zip(names, new, strict=True) if name != old}


def _with_lora(
    adapter: Contents,
    config: dict[str, Any] | None,
    renamed: dict[str, str],
    scale: float,
    checkpoint: Checkpoint[Any],
) -> Checkpoint[Any]:
    base = contents_of(checkpoint)
    settings = read_config(base.file, "config.json") or {}
    parts = lora_files.read(adapter, config, renamed)
    table, warnings, model = applying.apply(
        base.table, parts, scale, settings, config or {}, are_equal
    )
    for message in warnings:
        warn(message)
    arguments = _merged, adapter, config, renamed, scale, settings, model
    result = base.derive(table, Origin(Contents.then, arguments, [base]))
    return Checkpoint(result, options_of(checkpoint))


def _merged(
    base: Table,
    adapter: Contents,
    config: dict[str, Any] | None,
    renamed: dict[str, str],
    scale: float,
    settings: dict[str, Any],
    model: LiveModel | None,
) -> Table:
    """The same merge in another process, which need not ask transformers again."""
    parts = lora_files.read(adapter, config, renamed)
    if model is None:
        return applying.by_name(base, parts, scale, settings).table
    return applying.by_model(base, parts, scale, settings, model).table
