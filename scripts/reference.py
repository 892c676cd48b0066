"""Build docs/reference/*.md from the docstrings, with Sphinx. With --check, only compare."""

import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTE = "<!-- Built from the docstrings by scripts/reference.py. Edit those, not this page. -->\n\n"

with tempfile.TemporaryDirectory() as built:
    if build_main(["-q", "-W", "-b", "markdown", str(FOLDER / "source"), built]):
        sys.exit("Sphinx found a fault in a docstring.")
    pages = {page.name: NOTE + page.read_text("utf-8") for page in Path(built).glob("*.md")}
del pages["index.md"]  # docs/api.md is the index
if sys.argv[1:] != ["--check"]:
    for name, text in pages.items():
        (FOLDER / name).write_text(text, "utf-8")
if pages != {page.name: page.read_text("utf-8") for page in FOLDER.glob("*.md")}:
    sys.exit("docs/reference is out of date. Run: python scripts/reference.py")
