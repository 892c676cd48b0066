"""`restore` and `load_into`: a checkpoint's values in a caller's structure, types and dtypes."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, MutableMapping
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkeep.checkpoint import Checkpoint, contents_of, delivery_of
from tensorkeep.errors import RestoreError, listed, quoted, warn
from tensorkeep.format import skeleton
from tensorkeep.read.opener import Openable, SourceOptions, open
from tensorkeep.tensor.base import Tensor
from tensorkeep.threads import capped
from tensorkeep.tools.diff import are_equal
from tensorkeep.tree import stateful
from tensorkeep.tree.filling import Filling, can_be_filled
from tensorkeep.tree.matching import Matcher, RestoreReport, identity, wants_tensor
from tensorkeep.tree.nodes import (
    THROUGH,
    Pairs,
    is_module,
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
    template: Tree, source: Openable, *, strict: bool = True, **open_options: Unpack[SourceOptions]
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
    those that do not fit. A tensor that a shard index does not list is never unused.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "step": 9}, "run.safetensors")
    >>> tree, report = tk.restore({"w": np.zeros(2, "float32"), "step": 0}, "run.safetensors")
    >>> tree["w"].dtype.name, tree["step"], report.missing
    ('float32', 9, [])
    """
    objects: list[Any] = []
    _visit(
        template,
        lambda _, node: objects.append(node) if is_stateful(node) else None,
        lambda *_: None,
    )
    if objects:
        # Copied together, so that an optimizer's copy has the parameters of its module's copy.
        copies = dict(zip(map(id, objects), copy.deepcopy(objects), strict=True))
        template = _visit(template, lambda _, node: copies.get(id(node), node), same_type_as)
    return _Restoration(template, source, False, None, open_options).run(strict)


def load_into(
    target: Any,
    source: Openable,
    *,
    strict: bool = True,
    device: Any = None,
    **open_options: Unpack[SourceOptions],
) -> RestoreReport:
    """Change a live module or tree, so that it holds the values of a checkpoint.

    It matches and casts as `restore` does, before it changes anything. Tensors are filled where
    they lie, and other leaves are replaced in their dict or list. An optimizer gets all its saved
    state, even a fresh one that has none.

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
    would stay on the meta device.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "step": 9}, "run.safetensors")
    >>> state = {"w": np.zeros(2), "step": 0}
    >>> tk.load_into(state, "run.safetensors").loaded, state["step"]
    (['w', 'step'], 9)
    """
    return _Restoration(target, source, True, device, open_options).run(strict)[1]


def _visit(tree: Any, leaf: Any, container: Any, is_whole: Any = lambda *_: False) -> Any:
    def stops(name: str, node: Any) -> bool:
        return is_stateful(node) or is_whole(name, node)

    return map_tree(tree, leaf, container, stops, state_children)


class _Restoration:
    def __init__(
        self, tree: Any, source: Openable, in_place: bool, device: Any, options: Any
    ) -> None:
        if isinstance(tree, (str, os.PathLike, Checkpoint)) and not isinstance(
            source, (str, os.PathLike, bytes, Checkpoint)
        ):
            warn(
                f"The template is a {type(tree).__name__}, and the source a "
                f"{type(source).__name__}. They may be swapped: the template comes first."
            )
        checkpoint = open(source, **{"mode": "copy", **options})
        self._threads = delivery_of(checkpoint).threads
        self._matcher = Matcher(contents_of(checkpoint), needs_every_value=in_place)
        self._tree = tree
        self._in_place = in_place
        self._filling = Filling(device)
        self._leaves: dict[str, tuple[Any, bool]] = {}  # each with whether it is filled in place
        self._parts: dict[str, stateful.Whole] = {}
        self._states: set[int] = set()  # the empty "state" of each fresh optimizer's state dict
        # Each module, with its path and the entries that only its own load_state_dict can take.
        self._modules: list[tuple[Any, str | None, Any]] = []
        self._on_meta: list[str] = []

    def run(self, strict: bool) -> tuple[Any, RestoreReport]:
        with capped(self._threads):
            _visit(self._tree, self._match, lambda *_: None, self._is_whole)
            self._match_ties()
            report = self._matcher.finish()
            if strict and (report.missing or report.unused or report.mismatched):
                raise RestoreError(self._message(report), report)
            self._plan()
            made = {**self._matcher.matches, **self._filling.run()}
        for module, path, entries in self._modules:
            if entries:
                state = map_tree(
                    entries, made.get, same_type_as, self._matcher.is_whole, start=path
                )
                module.load_state_dict(self._only_loaded(state, path), strict=False)
        for name, part in self._parts.items():
            if part.fits and isinstance(part, stateful.Stateful):
                part.load(made)
            elif part.fits:
                made[name] = part.value(made)

        def leaf(name: str, old: Any) -> Any:
            stays = is_stateful(old) or (name in self._leaves and self._leaves[name][1])
            return old if stays else made.get(name, old)

        container = _updated if self._in_place else same_type_as
        result = _visit(self._tree, leaf, container, self._is_whole)
        if self._in_place and type(self._tree) is list:  # it may have been one plain value
            self._tree[:] = result
        return result, report

    def _only_loaded(self, state: Any, path: str | None) -> Any:
        report = self._matcher.report
        failed = [*report.missing, *report.mismatched]
        for key in list(state):
            name = skeleton.join(path, key)
            if any(own == name or own.startswith(f"{name}.") for own in failed):
                del state[key]
        return state

    def _is_whole(self, name: str, node: Any) -> bool:
        if isinstance(node, dict) and "param_groups" in node and type(node.get("state")) is dict:
            self._states.update([] if node["state"] else [id(node["state"])])
        has_state = id(node) in self._states and bool(self._matcher.values.get(name))
        return has_state or self._matcher.is_whole(name, node)

    def _match(self, name: str, old: Any) -> None:
        path = None if old is self._tree else name
        if is_module(old):
            self._match_module(path, old)
        elif is_stateful(old):
            self._parts[name] = stateful.for_object(path, old, self._matcher)
            self._parts[name].match()
        elif id(old) in self._states:
            self._parts[name] = stateful.Whole(name, old, self._matcher, True)
            self._parts[name].match()
        else:
            self._match_leaf(name, old, self._in_place and wants_tensor(old) and can_be_filled(old))

    def _match_leaf(self, name: str, old: Any, in_place: bool = False) -> None:
        self._matcher.match(name, old)
        self._leaves[name] = old, in_place

    def _match_module(self, path: str | None, module: Any) -> None:
        # A hook may put a copy in the state dict, and filling that would change nothing.
        live = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
        entries = module.state_dict(keep_vars=True)
        covered = set(map(id, entries.values()))
        for key in [key for key, value in entries.items() if id(value) in live]:
            self._match_leaf(skeleton.join(path, key), entries.pop(key), True)
        map_tree(entries, self._match_leaf, lambda *_: None, self._matcher.is_whole, start=path)
        self._modules.append((module, path, entries))
        for key, buffer in module.named_buffers():
            if buffer.is_meta and id(buffer) not in covered:
                self._on_meta.append(skeleton.join(path, key))
                self._matcher.report.missing.append(self._on_meta[-1])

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
        for part in self._parts.values():
            if part.fits:
                part.plan(self._filling)
        if self._in_place:
            replaced = {n for n, (_, fills) in self._leaves.items() if n in matches and not fills}

            def needs_parent(node: Any, pairs: Pairs) -> bool:
                return any(needs for _, needs in pairs) and not _can_change(node)

            if type(self._tree) is not list and _visit(
                self._tree,
                lambda name, old: name in replaced and not is_stateful(old),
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
        if self._on_meta:
            advice = (
                f"No checkpoint holds the buffers {listed(self._on_meta, 3)}, so they would stay "
                "on the meta device. Build only the parameters there, as "
                "accelerate.init_empty_weights does."
            )
        elif report.unused and not report.loaded and self._matcher.root is not None:
            advice = "If it holds more than this, pick the part with root=. " + advice
        return f"The checkpoint does not fit the template: {report}\n{advice}"


def _can_change(node: Any) -> bool:
    if is_record(node):
        return not node.__dataclass_params__.frozen
    return isinstance(node, (MutableMapping, list)) or hasattr(type(node), "set_value")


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
        elif is_record(node):
            setattr(node, key, new)
        else:
            node[key] = new
    return node
