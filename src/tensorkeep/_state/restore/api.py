"""`restore` and `load_into`: a checkpoint's values in a caller's structure, types and dtypes."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..._core.checkpoint import Checkpoint, contents_of, options_of
from ..._core.concurrency import Ranks, capped
from ..._core.errors import RestoreError, public
from ..._core.messages import listed, quoted
from ..._core.options import SourceKeywords
from ..._core.reader.opener import Openable, open_with
from ..._core.storage.location import Location
from ..._core.tensor.transfer import Progress
from ..nodes import (
    same_type_as,
)
from .filling import Filling
from .matching import Plan, map_objects, match, stateful_objects
from .parts import Leaf
from .report import Finding, RestoreReport, has_problems, report_of
from .saved import ABSENT, Saved
from .torch_loading import Backup, leaving_meta, load_module
from .torch_modules import ON_META, ModulePart
from .torch_optimizers import OptimizerPart

if TYPE_CHECKING:
    from typing_extensions import Unpack

Tree = TypeVar("Tree")


@public
def restore(
    template: Tree,
    source: Openable,
    *,
    strict: bool = True,
    progress: Progress | None = None,
    **open_options: Unpack[SourceKeywords],
) -> tuple[Tree, RestoreReport]:
    """Build a new tree like a template, with the values of a checkpoint.

    The result has the template's types, dtypes and frameworks, and the template stays as it is.
    Values are cast as `Checkpoint.cast` does it, but a float against an integer is a mismatch.
    Mutable leaves share memory only where the template's do.

    Parameters
    ----------
    template : object
        A tree as for `save_tree`. A `jax.ShapeDtypeStruct` or a meta tensor may describe a leaf.
    source : source
        Anything that `load` takes.
    strict : bool
        Whether a missing, unused or mismatched name is an error. If not, such leaves keep the
        template's values.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread. Raise in it to cancel.
    **open_options
        These options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `stem`, `variant` and `threads`.

    Returns
    -------
    tuple
        The new tree, and a `RestoreReport`.

    Raises
    ------
    RestoreError
        With `strict`, if the two do not fit. No tensor has been read then.

    Notes
    -----
    Plain values count as unused only if `save_tree` wrote the source. The template's own count as
    missing if the source has a tree record, or other plain values that found no place.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "step": 9}, "run.safetensors")
    >>> tree, report = tk.restore({"w": np.zeros(2, "float32"), "step": 0}, "run.safetensors")
    >>> tree["w"].dtype.name, tree["step"], report.missing
    ('float32', 9, [])
    """
    objects = list(stateful_objects(template).values())
    if objects:
        # Copied together, so that an optimizer's copy has the parameters of its module's copy.
        copies = dict(zip(map(id, objects), copy.deepcopy(objects), strict=True))
        template = map_objects(template, lambda _, node: copies.get(id(node), node), same_type_as)
    return run(template, source, Request(False, strict, None, progress), open_options)


@public
def load_into(
    target: Any,
    source: Openable,
    *,
    strict: bool = True,
    device: Any = None,
    progress: Progress | None = None,
    **open_options: Unpack[SourceKeywords],
) -> RestoreReport:
    """Change a live module or tree, so that it holds the values of a checkpoint.

    It matches and casts as `restore` does, before it changes anything. Tensors are filled where
    they lie. Generators, sets, deques, Namespaces and lists of plain values take their saved
    contents, as does a dict or a list that is empty in the target. Other leaves are replaced in
    their dict or list.

    A module ends as its `load_state_dict` would leave it, with its hooks and overrides. Names match
    with or without the `module.` and `_orig_mod.` of DDP and `torch.compile`. An optimizer's state
    follows its parameters' names, which are known if the module is in the same tree.

    Parameters
    ----------
    target : object
        A torch module, or a tree of modules, optimizers, tensors and plain values.
    source : source
        Anything that `load` takes. A stream that cannot seek waits in the temporary folder until
        all of it has come. The source may be made of the target's own tensors, but a `Lazy` or a
        `map` function must not read those by itself.
    strict : bool
        Whether a missing, unused or mismatched name is an error.
    device : optional
        Where to make the parameters that are on the meta device. They keep their identity and their
        ties.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread. Raise in it to cancel.
    **open_options
        These options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `stem`, `variant` and `threads`.

    Returns
    -------
    RestoreReport
        What was loaded, and what did not fit.

    Raises
    ------
    RestoreError
        With `strict`, if the two do not fit. Nothing has changed then. If reading fails later, the
        target is partly filled.
    TypeError
        If the target is immutable and holds a value that must be replaced.

    Notes
    -----
    A name that the target ties to a loaded one counts as loaded, and two values for one parameter
    are a mismatch. A plain value that the source lacks is always missing, and so is a buffer that
    would stay on the meta device. A parameter never takes integers for floats, which torch would
    convert. docs/training.md says what a module's own loading code costs.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "step": 9}, "run.safetensors")
    >>> state = {"w": np.zeros(2), "step": 0}
    >>> tk.load_into(state, "run.safetensors").loaded, state["step"]
    (['w', 'step'], 9)
    """
    return run(target, source, Request(True, strict, device, progress), open_options)[1]


class Request(NamedTuple):
    in_place: bool
    strict: bool = True
    device: Any = None
    progress: Progress | None = None
    ranks: Ranks = Ranks()  # those that load this checkpoint together


def run(
    template: Any, source: Any, request: Request, keywords: Mapping[str, Any]
) -> tuple[Any, RestoreReport]:
    """Match, check and fill."""

    def opened_and_matched() -> tuple[Saved, Plan, int | None]:
        _check_order(template, source)
        checkpoint = open_with(source, {"mode": "copy", **keywords}, streams="spool")
        saved, threads = Saved(contents_of(checkpoint)), options_of(checkpoint).threads
        if isinstance(source, dict):  # a state dict
            saved.notes.add_versions(None, getattr(source, "_metadata", None))
        with capped(threads):
            return saved, match(template, saved, request.in_place), threads

    saved, plan, threads = request.ranks.all_or_none(opened_and_matched)
    plan = _without_what_others_take(plan, request.ranks)
    request.ranks.all_or_none(partial(_check, plan, saved, request))
    with capped(threads):
        return request.ranks.all_or_none(partial(fill, plan, saved, request))


def _check_order(template: Any, source: Any) -> None:
    sources = (str, os.PathLike, Checkpoint)
    if isinstance(template, sources) and not isinstance(source, (*sources, Location, bytes)):
        raise TypeError(
            f"The template is a {type(template).__name__}, and the source a "
            f"{type(source).__name__}. The template comes first. For one like a Checkpoint, pass "
            "what tensorkeep.load gives."
        )


def _without_what_others_take(plan: Plan, ranks: Ranks) -> Plan:
    """Ranks may hold different names, as pipeline stages do."""
    if ranks.size == 1:
        return plan
    spare = {finding.name for finding in plan.findings if finding.kind == "unused"}
    unused = set.intersection(*ranks.share(lambda: spare))
    return plan._replace(
        findings=[f for f in plan.findings if f.kind != "unused" or f.name in unused]
    )


def _check(plan: Plan, saved: Saved, request: Request) -> None:
    if request.strict and has_problems(plan.findings):
        doubts = [doubt for module in _modules(plan) for doubt in module.doubts]
        raise _error(plan, saved, plan.findings + doubts)
    if request.in_place and plan.root.needs_parent():
        raise TypeError(
            f"A {type(plan.root.old).__name__} cannot be changed, and it holds values that must be "
            "replaced. Put it in a dict, or use tk.restore."
        )


def _modules(plan: Plan) -> list[ModulePart]:
    return [part for part in plan.parts if isinstance(part, ModulePart)]


def fill(plan: Plan, saved: Saved, request: Request) -> tuple[Any, RestoreReport]:
    filling, modules, findings = (
        Filling(request.device, request.progress),
        _modules(plan),
        plan.findings,
    )
    for part in plan.parts:
        part.request(filling)
    failed = {finding.name for finding in findings if finding.kind in ("missing", "mismatched")}
    backup = None
    if request.strict and any(module.doubts for module in modules):
        # A module's own code has yet to say whether it fits, so keep a way back.
        filled = [part.old for part in plan.parts if isinstance(part, Leaf) and part.in_place]
        backup = Backup([module.old for module in modules], filled)
    with leaving_meta(module.old for module in modules):
        try:
            made = filling.run()
            for module in modules:
                verdict, refusal = load_module(module, made, failed, request.strict, request.device)
                findings = findings + verdict
                if request.strict and has_problems(verdict):
                    raise _error(plan, saved, findings, refusal)
        except BaseException:
            if backup:
                backup.put_back()
            raise
    for part in plan.parts:
        if isinstance(part, OptimizerPart):
            part.load(made)
    return plan.root.result(made), report_of(findings)


def _error(
    plan: Plan, saved: Saved, findings: list[Finding], refusal: str | None = None
) -> RestoreError:
    report = report_of(findings)
    way_out = "Adapt it with rename, select or transpose, or pass strict=False to restore the rest."
    missing = [p.old for p in plan.parts if isinstance(p, Leaf) and p.tensor is None and not p.used]
    if on_meta := [finding.name for finding in findings if finding.why == ON_META]:
        way_out = (
            f"No checkpoint holds the buffers {listed(on_meta, 3)}, so they would stay on the meta "
            "device. Build only the parameters there, as accelerate.init_empty_weights does."
        )
    elif report.loaded and any(getattr(old, "is_meta", False) for old in missing):
        way_out = (
            "If a missing weight is tied to another, call model.tie_weights() first, since "
            f"init_empty_weights undoes ties. {way_out}"
        )
    elif report.unused and not report.loaded and saved.root is not ABSENT:
        way_out = f"If it holds more than this, pick the part with root=. {way_out}"
    if refusal:
        way_out += f"\nThe module's own load_state_dict says: {quoted(refusal, 1000)}"
    return RestoreError(f"The checkpoint does not fit the template: {report}\n{way_out}", report)
