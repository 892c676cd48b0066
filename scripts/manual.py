"""Build the guides and the reference as one HTML site: in build/html, or in the folder given."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = """
project = html_title = "tensorkeep"
extensions = ["myst_parser"]
root_doc = "README"
exclude_patterns = ["docs/reference/source"]
myst_heading_anchors = 4
suppress_warnings = ["myst.header"]  # the reference has no second level
html_theme = "furo"
html_show_copyright = smartquotes = False
"""


def add_contents(page):
    """Put the pages that this one's tables link to under it in the side bar, in their order."""
    text = page.read_text("utf-8")
    rows = "".join(line for line in text.splitlines() if line.startswith("|"))
    links = dict.fromkeys(re.findall(r"\]\(([\w/]+)\.md\)", rows))
    page.write_text(text + "\n".join(["\n```{toctree}\n:hidden:\n", *links, "```\n"]), "utf-8")


def shorten_headings(page):
    """A signature is too long for a heading, so it goes below its name."""

    def heading(found):
        return f"{found[1]} {found[2]}\n\n`{found[2]}{found[3]}`".replace("\\*", "*")

    signature = r"(?m)^(#+) (?:\*\w+\* )?(\w+)(\(.*)$"
    text = re.sub(signature, heading, page.read_text("utf-8"))
    page.write_text(text, "utf-8")


site = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "html"
with tempfile.TemporaryDirectory() as name:
    source = Path(name)
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in [*ROOT.glob("*.md"), ROOT / "LICENSE"]:
        shutil.copy(file, source)
    (source / "conf.py").write_text(SETTINGS, "utf-8")
    for page in (source / "docs" / "reference").glob("*.md"):
        shorten_headings(page)
    add_contents(source / "README.md")
    add_contents(source / "docs" / "api.md")
    if build_main(["-q", "-W", "-E", "-b", "html", name, str(site)]):
        sys.exit("Sphinx found a fault in a page.")
print(f"Open {site / 'README.html'}")
