"""The manual's examples run, and it names everything that is public."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import tensorkeep as tk
from tensorkeep.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)
    assert found
    return found


def run(code):
    Path("example.py").write_text("\n".join(code), encoding="utf-8")
    runpy.run_path("example.py")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/safetensors.md"])
def test_the_short_examples_run(page):
    run(blocks(page, "python"))
    assert tk.verify("model.safetensors").ok


@pytest.mark.parametrize("page", ["guide", "training", "converting", "storage"])
def test_the_guide_runs(page, torch, fsspec, gguf):
    run(blocks(f"docs/{page}.md", "python"))
    written = list(Path().rglob("*.safetensors"))
    assert written and all(tk.verify(file).ok for file in written)


def test_the_first_page_runs_without_torch():
    run([block for block in blocks("docs/guide.md", "python") if "torch" not in block])
    assert tk.verify("shards").ok


def test_the_quickstart_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    assert "Still tied: True" in capsys.readouterr().out


def test_the_command_lines_run():
    run(blocks("docs/guide.md", "python")[:1])
    for line in "".join(blocks("docs/cli.md", "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "convert", "meta"])
def test_every_flag_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags and flags <= set(re.findall(r"--[a-z-]+", text_of("docs/cli.md")))


def test_every_name_and_argument_is_in_the_reference():
    text = text_of("docs/api.md")
    public = {name: getattr(tk, name) for name in tk.__all__}
    public |= {
        name: member
        for name, member in vars(tk.Checkpoint).items()
        if name[0] != "_" and name != "get"
    }
    for name, member in public.items():
        assert f"`{name}" in text
        if inspect.isfunction(member) or name in ("Lazy", "Writer"):
            written = re.search(rf"`{name}\(([^`]*)", text)[1]
            assert all(p in written for p in inspect.signature(member).parameters if p != "self"), (
                name
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
