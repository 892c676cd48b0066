"""The notebook view: nested <details>, with no script, so it also shows in a saved notebook."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from html import escape
from itertools import islice

from ..messages import printable
from .outline import Node, counted, human_size

_ROWS = 800
_ROWS_PER_MODULE = 50
_METADATA_ROWS = 20
# The colours are translucent or inherited, to suit light and dark themes.
_STYLE = (
    "<style>"
    ".tk{font:13px/1.7 ui-monospace,monospace;max-width:62em;text-align:left}"
    ".tk details>:not(summary){margin-left:1.3em}"
    ".tk summary,.tk p{display:flex;gap:1em;align-items:center;margin:0;white-space:nowrap}"
    ".tk summary{cursor:pointer}"
    ".tk summary:hover,.tk p:hover{background:#8882}"
    ".tk b{flex:1;font-weight:400;overflow:hidden;text-overflow:ellipsis}"
    ".tk b::before{content:'';display:inline-block;width:1.3em}"
    ".tk summary b::before{content:'\\25B8'}"
    ".tk [open]>summary b::before{content:'\\25BE'}"
    ".tk span{opacity:.7;max-width:60%;overflow:hidden;text-overflow:ellipsis}"
    ".tk u{flex:none;width:6em;text-align:right;text-decoration:none}"
    ".tk s{flex:none;width:8em;height:.7em;background:#8883}"
    ".tk i{display:block;height:100%;background:#3b82c4}"
    "</style>"
)


def _text(text: str) -> str:
    return escape(printable(text if len(text) <= 100 else text[:100] + "..."))


def render(root: Node, metadata: Mapping[str, str]) -> str:
    shown = _budgeted(root)

    def row(node: Node) -> str:
        if node.target is not None:
            detail = f"shares {node.target}"
        elif node.info:
            detail = f"{node.info.code} {list(node.info.shape)}"
        else:
            detail = f"{counted(node.tensors, 'tensor')}, {counted(node.parameters, 'parameter')}"
        cells = (
            f"<b>{'Checkpoint' if node is root else _text(node.label)}</b>"
            f"<span>{_text(detail)}</span>"
            f"<u>{human_size(node.nbytes)}</u>"
            f'<s><i style="width:{100 * node.nbytes / (root.nbytes or 1):.1f}%"></i></s>'
        )
        if node.info:
            return f"<p>{cells}</p>"
        body = "".join(map(row, shown[node])) + _more(len(node.children) - len(shown[node]))
        return (
            f"<details{' open' if node is root else ''}><summary>{cells}</summary>{body}</details>"
        )

    return f'<div class="tk">{_STYLE}{row(root)}{_metadata(metadata)}</div>'


def _budgeted(root: Node) -> dict[Node, list[Node]]:
    """The members to show of each module. Breadth first, so that the rows go to the top levels."""
    shown = {}
    rows = _ROWS
    waiting = deque([root])
    while waiting:
        node = waiting.popleft()
        shown[node] = node.members()[: min(rows, _ROWS_PER_MODULE)] if rows else []
        rows -= len(shown[node])
        waiting += shown[node]
    return shown


def _more(count: int) -> str:
    return f"<p><b>... {count:,} more: narrow the view with select()</b></p>" if count else ""


def _metadata(metadata: Mapping[str, str]) -> str:
    if not metadata:
        return ""
    items = islice(metadata.items(), _METADATA_ROWS)
    rows = "".join(f"<p><b>{_text(key)}</b><span>{_text(value)}</span></p>" for key, value in items)
    summary = f"<summary><b>metadata</b><span>{counted(len(metadata), 'key')}</span></summary>"
    return f"<details>{summary}{rows}</details>"
