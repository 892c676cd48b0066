"""Rules of the source's layout that import-linter cannot state."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text(encoding="utf-8")
    )
    for path in (ROOT / "src").rglob("*.py")
}


def imports_of(name):
    is_package = any(other.startswith(f"{name}.") for other in SOURCES)
    package = name if is_package else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
            yield from (name if name in SOURCES else module for name in names)


def test_the_package_never_imports_itself_by_name():
    by_name = r"^\s*(?:from|import) tensorkeep\b|import_module\(f?\"(?:tensorkeep|\.)"
    assert [name for name, code in SOURCES.items() if re.search(by_name, code, re.MULTILINE)] == []


def test_no_module_imports_itself_in_a_circle_even_through_its_package_or_lazily():
    graph = {name: set(imports_of(name)) for name in SOURCES}
    assert "tensorkeep._core.errors" in graph["tensorkeep"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES) > 100


def test_a_tables_columns_stay_inside_the_tensor_package():
    users = {
        name for name, code in SOURCES.items() if re.search(r"(?<!\))\.columns\b|\bColumns", code)
    }
    assert "tensorkeep._core.tensor.table" in users
    assert [name for name in users if not name.startswith("tensorkeep._core.tensor.")] == []


def test_all_the_hidden_state_is_documented():
    pattern = r"^(\w+)(?::.*)? = (?:ContextVar\(|_OfThisThread\()"
    found = [name for code in SOURCES.values() for name in re.findall(pattern, code, re.MULTILINE)]
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert len(found) == sum(
        map(
            len, (re.findall(r"ContextVar\(|threading\.local\b", code) for code in SOURCES.values())
        )
    )
    assert found and [name for name in found if f"| `{name}` " not in page] == []
