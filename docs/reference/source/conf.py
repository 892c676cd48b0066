"""Sphinx settings. `python scripts/reference.py` builds the pages one folder up from these."""

from docutils import nodes
from sphinx import addnodes

project = "tensorkeep"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_markdown_builder"]
default_role = "literal"
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
highlight_language = "pycon"
napoleon_use_ivar = True
napoleon_use_rtype = False
smartquotes = False


def simplify(app, tree):
    """Use only the markup that reads well as plain Markdown."""
    for node in list(tree.findall(addnodes.pending_xref)):
        node.replace_self(node.children)
    # The Markdown builder would drop the * before keyword-only arguments, which is an abbreviation.
    for kind in (nodes.abbreviation, addnodes.literal_emphasis):
        for node in list(tree.findall(kind)):
            node.replace_self(nodes.Text(node.astext()))
    for node in list(tree.findall(addnodes.literal_strong)):
        text = node.astext()
        node.replace_self(nodes.literal(text, text) if text.strip(", ") else nodes.Text(text))
    for node in list(tree.findall(nodes.rubric)):
        node.replace_self(nodes.paragraph("", "", nodes.strong("", node.astext())))


def setup(app):
    app.connect("doctree-read", simplify)
