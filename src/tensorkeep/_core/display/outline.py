"""Names folded into modules, with totals."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from ..tensor.table import TensorInfo

_DEPTH = 16  # parts of a name beyond this stay together


def human_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"


class Node:
    """A module, or a tensor if it has `info`. Aliases add to neither parameters nor bytes."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.children: dict[tuple[str, bool], Node] = {}
        self.info: TensorInfo | None = None
        self.name = ""  # a tensor's full name
        self.target: str | None = None
        self.tensors = self.parameters = self.nbytes = 0

    def totals(self) -> str:
        return (
            f"{counted(self.tensors, 'tensor')}, {counted(self.parameters, 'parameter')}, "
            f"{human_size(self.nbytes)}"
        )

    def members(self) -> list[Node]:
        """The children in natural order, each merged with its only child while it has just one."""
        nodes = []
        for node in sorted(self.children.values(), key=_natural):
            label = node.label
            while len(node.children) == 1:
                [node] = node.children.values()
                label += f".{node.label}"
            merged = Node(label)
            vars(merged).update(vars(node), label=label)
            nodes.append(merged)
        return nodes


def runs(members: list[Node]) -> list[list[Node]]:
    """The members in groups: layers that are numbered one after another, and are alike."""
    found: list[list[Node]] = []
    last = None
    for member in members:
        number, _, rest = member.label.partition(".")
        is_numbered = number.isascii() and number.isdigit() and len(number) < 10
        form = (rest, _form(member)) if is_numbered else None
        if form and last == (int(number) - 1, form):
            found[-1].append(member)
        else:
            found.append([member])
        last = form and (int(number), form)
    return found


def _form(node: Node) -> object:
    tensor = node.info and (node.info.code, node.info.shape, node.target is None)
    return tensor, {key: _form(child) for key, child in node.children.items()}


def _natural(node: Node) -> tuple[int, str]:
    return len(node.label) if node.label.isdigit() else 1 << 30, node.label


def outline(infos: Mapping[str, TensorInfo], aliases: Mapping[str, str], fold: bool = True) -> Node:
    root = Node("")
    for name, info in infos.items():
        parts = name.split(".", _DEPTH if fold else 0)
        path = [root]
        for depth, part in enumerate(parts, 1):
            key = part, depth == len(parts)  # "a" may be both a tensor and a module
            if key not in path[-1].children:
                path[-1].children[key] = Node(part)
            path.append(path[-1].children[key])
        path[-1].name, path[-1].info, path[-1].target = name, info, aliases.get(name)
        parameters, nbytes = (
            (0, 0) if name in aliases or not info.nbytes else (prod(info.shape), info.nbytes)
        )
        for node in path:
            node.tensors += 1
            node.parameters += parameters
            node.nbytes += nbytes
    return root
