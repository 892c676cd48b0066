"""`restore` and `load_into`: a checkpoint's values in a caller's structure, types and dtypes."""

from __future__ import annotations

import copy
import os
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep.checkpoint import Checkpoint, contents_of, delivery_of
from tensorkeep.errors import RestoreError, listed, quoted, warn
from tensorkeep.format import skeleton
from tensorkeep.read.opener import Openable, SourceOptions, open
from tensorkeep.storage.location import Location
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.equality import are_equal
from tensorkeep.tensor.transfer import Progress
from tensorkeep.threads import capped
from tensorkeep.tree import generators, identities, modules, optimizers, per_rank, stateful
from tensorkeep.tree.filling import Filling, can_be_filled
from tensorkeep.tree.matching import Matcher, RestoreReport, identity, wants_tensor
from tensorkeep.tree.nodes import (
    THROUGH,
    Pairs,
    is_module,
    is_optimizer,
    is_record,
    is_stateful,
    map_tree,
    same_type_as,
    state_children,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

Tree = TypeVar("Tree")


def restore(
    template: Tree,
    source: Openable,
    *,
    strict: bool = True,
    progress: Progress | None = None,
    **open_options: Unpack[SourceOptions],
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
        Anything that `open` takes.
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
    Plain values count as missing or unused only if `save_tree` wrote the source, and it has not
    been transformed. After a transform they load where the template has them, and a warning names
    those that do not fit.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "step": 9}, "run.safetensors")
    >>> tree, report = tk.restore({"w": np.zeros(2, "float32"), "step": 0}, "run.safetensors")
    >>> tree["w"].dtype.name, tree["step"], report.missing
    ('float32', 9, [])
    """
    objects = list(_stateful_objects(template).values())
    if objects:
        # Copied together, so that an optimizer's copy has the parameters of its module's copy.
        copies = dict(zip(map(id, objects), copy.deepcopy(objects), strict=True))
        template = _visit(
            template, lambda _, node: copies.get(id(node), node), same_type_as, _is_long
        )
    return _Restoration(template, source, False, None, progress, open_options).run(strict)


def load_into(
    target: Any,
    source: Openable,
    *,
    strict: bool = True,
    device: Any = None,
    progress: Progress | None = None,
    **open_options: Unpack[SourceOptions],
) -> RestoreReport:
    """Change a live module or tree, so that it holds the values of a checkpoint.

    It matches and casts as `restore` does, before it changes anything. Tensors are filled where
    they lie. Generators, sets, deques and Namespaces take their saved contents, as does a dict that
    is empty in the target. Other leaves are replaced in their dict or list.

    A module ends as its `load_state_dict` would leave it, with its hooks and overrides. Names match
    with or without the `module.` and `_orig_mod.` of DDP and `torch.compile`. An optimizer's state
    follows its parameters' names, which are known if the module is in the same tree.

    Parameters
    ----------
    target : object
        A torch module, or a tree of modules, optimizers, tensors and plain values.
    source : source
        Anything that `open` takes. It may be made of the target's own tensors, but a `Lazy` or a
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
    return _Restoration(target, source, True, device, progress, open_options).run(strict)[1]


def _visit(tree: Any, leaf: Any, container: Any, is_whole: Any = lambda *_: False) -> Any:
    def stops(name: str, node: Any) -> bool:
        return is_stateful(node) or is_whole(name, node)

    return map_tree(tree, leaf, container, stops, state_children)


def _is_long(name: str, node: Any) -> bool:
    return skeleton.is_long_list(node)


def _stateful_objects(tree: Any) -> dict[str | None, Any]:
    leaves: dict[str, Any] = {}
    _visit(tree, leaves.__setitem__, lambda *_: None, _is_long)
    return {None if own is tree else name: own for name, own in leaves.items() if is_stateful(own)}


class _Restoration:
    def __init__(
        self,
        tree: Any,
        source: Openable,
        in_place: bool,
        device: Any,
        progress: Progress | None,
        options: Any,
    ) -> None:
        if isinstance(tree, (str, os.PathLike, Checkpoint)) and not isinstance(
            source, (str, os.PathLike, Location, bytes, Checkpoint)
        ):
            raise TypeError(
                f"The template is a {type(tree).__name__}, and the source a "
                f"{type(source).__name__}. The template comes first. For one like a Checkpoint, "
                "pass what tensorkeep.load gives."
            )
        checkpoint = open(source, **{"mode": "copy", **options})
        self._threads = delivery_of(checkpoint).threads
        self._matcher = Matcher(contents_of(checkpoint), needs_every_value=in_place)
        if isinstance(source, dict):  # a state dict
            self._matcher.notes.add_versions(None, getattr(source, "_metadata", None))
        self._tree = tree
        self._in_place = in_place
        self._device = device
        self._filling = Filling(device, progress)
        self._leaves: dict[str, tuple[Any, bool]] = {}  # each with whether it is filled in place
        self._parts: dict[str, stateful.Whole] = {}
        self._modules: list[modules.Module] = []
        self._optimizers: dict[str | None, Any] = {}
        self._wholes: dict[tuple[str, type], bool] = {}  # so that each answer stays the same

    def run(self, strict: bool) -> tuple[Any, RestoreReport]:
        with capped(self._threads):
            _visit(self._tree, self._match, lambda *_: None, self._is_whole)
            self._match_optimizers()
            self._match_ties()
            report = self._matcher.finish()
            if strict and modules.has_problems(report):
                for module in self._modules:
                    report.missing.extend(module.doubts.missing)
                    report.unused.extend(module.doubts.unused)
                    report.mismatched.update(module.doubts.mismatched)
                raise RestoreError(self._message(report), report)
            self._plan()
            made = self._load_tensors(strict)
        for name, part in self._parts.items():
            if part.fits and isinstance(part, stateful.Stateful):
                part.load(made)
            elif part.fits:
                made[name] = part.value(made)

        def leaf(name: str, old: Any) -> Any:
            stays = is_stateful(old) or (name in self._leaves and self._leaves[name][1])
            new = old if stays else made.get(name, old)
            return _overwritten(old, new) if self._in_place and new is not old else new

        container = _updated if self._in_place else same_type_as
        result = _visit(self._tree, leaf, container, self._is_whole)
        if self._in_place and type(self._tree) is list:  # it may have been one plain value
            self._tree[:] = result
        return result, report

    def _load_tensors(self, strict: bool) -> dict[str, Any]:
        """Where a module's own code has yet to say whether it fits, keep a way back."""
        report, backup = self._matcher.report, None
        if strict and any(modules.has_problems(module.doubts) for module in self._modules):
            filled = [old for old, in_place in self._leaves.values() if in_place]
            backup = modules.Backup([module.module for module in self._modules], filled)
        self._warn_of_undone_ties()
        for module in self._modules:
            module.before_filling()
        try:
            made = {**self._matcher.matches, **self._filling.run()}
            for module in self._modules:
                refusal = module.load(made, strict, self._device)
                if strict and modules.has_problems(report):
                    said = f"\nThe module's own load_state_dict says: {quoted(refusal, 1000)}"
                    raise RestoreError(self._message(report) + (said if refusal else ""), report)
        except BaseException:
            if backup:
                backup.put_back()
            raise
        finally:
            for module in self._modules:
                module.after_filling()
        return made

    def _is_whole(self, name: str, node: Any) -> bool:
        if type(node) in skeleton.SCALARS:
            return False
        key = name, type(node)
        if key not in self._wholes:
            self._wholes[key] = self._takes_whole(name, node) or self._matcher.is_whole(name, node)
        return self._wholes[key]

    def _takes_whole(self, name: str, node: Any) -> bool:
        matcher = self._matcher
        saved: Any = matcher.root if node is self._tree else matcher.values.get(name)
        if per_rank.is_per_rank(node) and per_rank.is_saved_part(saved):
            is_ours, own = per_rank.is_for_this_rank(saved, name), per_rank.place()[0]
            others = {
                r: part for r, part in saved[per_rank.PARTS].items() if not is_ours or r != own
            }
            self._matcher.use(
                None if node is self._tree else name, {**saved, per_rank.PARTS: others}
            )
            return not is_ours
        if isinstance(node, dict):
            return not node and node is not self._tree and type(saved) is dict and bool(saved)
        is_container = isinstance(node, (deque, Namespace)) and not is_record(node)
        return is_container and skeleton.children(saved) is not None

    def _match(self, name: str, old: Any) -> None:
        path = None if old is self._tree else name
        if is_module(old):
            self._modules.append(modules.Module(path, old, self._matcher))
            self._modules[-1].match(self._match_leaf)
        elif is_optimizer(old):
            self._optimizers[path] = old  # once the parameters have their names
        elif is_stateful(old):
            self._parts[name] = stateful.Stateful(path, old, self._matcher)
            self._parts[name].match()
        elif isinstance(old, (dict, deque, Namespace)):
            self._parts[name] = stateful.Whole(path, old, self._matcher, False)
            self._parts[name].match()
        elif not per_rank.is_per_rank(old):
            self._match_leaf(name, old, self._in_place and wants_tensor(old) and can_be_filled(old))

    def _match_leaf(
        self, name: str, old: Any, in_place: bool = False, saved_as: str | None = None
    ) -> None:
        self._matcher.match(name, old, saved_as)
        self._leaves[name] = old, in_place

    def _match_optimizers(self) -> None:
        names = identities.parameter_names({own.path: own.module for own in self._modules})
        for path, optimizer in self._optimizers.items():
            part = optimizers.Optimizer(path, optimizer, self._matcher, names)
            part.match()
            # First, so that a scheduler that sets the learning rate as it loads has the last word.
            self._parts = {skeleton.name_at(path): part, **self._parts}

    def _warn_of_undone_ties(self) -> None:
        """`init_empty_weights` makes a parameter of its own for each name of a tie."""
        firsts: dict[Hashable, tuple[str, Any]] = {}
        for name, (old, in_place) in self._leaves.items():
            tensor = self._matcher.matches.get(name)
            if in_place and getattr(old, "is_meta", False) and tensor and tensor.spec.size:
                first, other = firsts.setdefault(tensor.key(), (name, old))
                if other is not old:
                    warn(
                        f"The checkpoint ties {quoted(name)} to {quoted(first)}, and the module "
                        "on the meta device does not, so they would drift apart in training. "
                        "init_empty_weights undoes ties: call model.tie_weights() before loading."
                    )

    def _match_ties(self) -> None:
        """One tensor under several names needs one value, under any of them."""
        matches, report = self._matcher.matches, self._matcher.report
        ties: dict[Hashable, list[str]] = {}
        for name, (old, in_place) in self._leaves.items():
            if in_place:
                ties.setdefault(identity(old), []).append(name)
        for names in ties.values():
            given = [name for name in names if name in matches]
            for name in given[1:]:
                a, b = matches[given[0]], matches[name]
                if not are_equal(a, b):
                    report.mismatched[name] = (
                        f"differs from {quoted(given[0])} in the checkpoint, and is tied to it in "
                        "the template"
                    )
            if any(name in report.mismatched for name in names):
                for name in given:
                    del matches[name]
                    report.loaded.remove(name)
            elif given:
                for name in names:
                    if name not in matches:
                        matches[name] = matches[given[0]]
                        report.missing.remove(name)
                        report.loaded.append(name)

    def _plan(self) -> None:
        matches = self._matcher.matches
        for name, (old, in_place) in self._leaves.items():
            if isinstance(matches.get(name), Tensor):
                self._filling.add(name, old, matches[name], in_place)
        for module in self._modules:
            module.plan(self._filling)
        for part in [own for own in self._parts.values() if own.fits]:
            part.plan(self._filling)
        if self._in_place:
            replaced = {n for n, (_, fills) in self._leaves.items() if n in matches and not fills}

            def needs_parent(node: Any, pairs: Pairs) -> bool:
                return any(needs for _, needs in pairs) and not _can_change(node)

            if type(self._tree) is not list and _visit(
                self._tree,
                lambda name, old: (
                    name in replaced and not is_stateful(old) and not _is_mutable(old)
                ),
                needs_parent,
                self._is_whole,
            ):
                raise TypeError(
                    f"A {type(self._tree).__name__} cannot be changed, and it holds values that "
                    "must be replaced. Put it in a dict, or use tk.restore."
                )

    def _message(self, report: RestoreReport) -> str:
        advice = (
            "Adapt it with rename, select or transpose, or pass strict=False to restore the rest."
        )
        on_meta = [name for module in self._modules for name in module.on_meta]
        missing = [self._leaves[name][0] for name in report.missing if name in self._leaves]
        if on_meta:
            advice = (
                f"No checkpoint holds the buffers {listed(on_meta, 3)}, so they would stay "
                "on the meta device. Build only the parameters there, as "
                "accelerate.init_empty_weights does."
            )
        elif any(getattr(old, "is_meta", False) for old in missing) and report.loaded:
            advice = (
                "If a missing weight is tied to another, call model.tie_weights() first, since "
                f"init_empty_weights undoes ties. {advice}"
            )
        elif report.unused and not report.loaded and self._matcher.root is not None:
            advice = "If it holds more than this, pick the part with root=. " + advice
        return f"The checkpoint does not fit the template: {report}\n{advice}"


def _can_change(node: Any) -> bool:
    if is_record(node):
        return not node.__dataclass_params__.frozen
    is_container = isinstance(node, (MutableMapping, list, deque, Namespace, per_rank.PerRank))
    return is_container or hasattr(type(node), "set_value")


def _is_mutable(old: Any) -> bool:
    return isinstance(old, set) or bool(generators.kind_of(old))


def _overwritten(old: Any, new: Any) -> Any:
    """`old` with the contents of `new` where it can take them, since others may hold it too."""
    if kind := generators.kind_of(old):
        generators.put(old, generators.state_of(new, kind))
    elif isinstance(old, Namespace) and isinstance(new, Namespace):
        _overwritten(vars(old), vars(new))
    elif isinstance(old, deque) and isinstance(new, deque) and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    elif isinstance(old, set) and isinstance(new, set):
        old.clear()
        old |= new
    elif isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        for key, value in new.items():  # a Counter's `update` would add
            old[key] = value
    else:
        return new
    return old


def _updated(node: Any, pairs: Pairs) -> Any:
    """`node` with its new children: itself if it can change, and otherwise one like it."""
    olds = state_children(node) or []
    changed = [
        (key, new) for (key, old), (_, new) in zip(olds, pairs, strict=True) if new is not old
    ]
    if changed and not _can_change(node):
        return same_type_as(node, pairs)
    for key, new in changed:
        if key is THROUGH:
            node.set_value(new)  # an nnx Variable
        elif isinstance(node, per_rank.PerRank):
            node.value = new
        elif is_record(node) or isinstance(node, Namespace):
            setattr(node, key, new)
        else:
            node[key] = new
    return node
