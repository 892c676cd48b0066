"""The manual's examples run, and it names everything that is public."""

import doctest
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep._cli import main
from tensorkeep._core.tensor.transfer.jobs import Cutter
from tensorkeep._core.writer.intake import take_in

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)
    assert found
    return found


def run(code):
    Path("example.py").write_text("\n".join(code), encoding="utf-8")
    return runpy.run_path("example.py")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/safetensors.md"])
def test_the_short_examples_run(page):
    run(blocks(page, "python"))
    assert tk.verify("model.safetensors").ok


@pytest.mark.parametrize("page", ["guide", "training", "converting", "storage", "deltas"])
def test_the_guide_runs(page, torch, fsspec, gguf, lightning, accelerate, jax):
    run(blocks(f"docs/{page}.md", "python"))
    written = list(Path().rglob("*.safetensors"))
    assert written and all(tk.verify(file).ok for file in written)


def test_the_embedding_guide_runs():
    page = run(blocks("docs/embedding.md", "python"))
    with pytest.raises(ValueError, match="too large"):
        page["accept"](tk.dumps(dict.fromkeys("abc", np.ones(1000, "u1"))), 2000)


def test_the_example_server_runs(fsspec, aiohttp, capsys):
    runpy.run_path(str(ROOT / "examples" / "server.py"), run_name="__main__")
    assert "[4, 5, 6, 7]], dtype=bfloat16" in capsys.readouterr().out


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


PUBLIC = {name: getattr(tk, name) for name in tk.__all__ if name != "adapters"}
PUBLIC |= {f"adapters.{name}": getattr(tk.adapters, name) for name in tk.adapters.__all__}
MEMBERS = {
    f"{owner}.{name}": member
    for owner, kind in PUBLIC.items()
    for name, member in (vars(kind).items() if inspect.isclass(kind) else ())
    if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property))
}
WITH_ONE_EXAMPLE = ("Header", "Writer", "BackgroundSaver", "CheckpointManager", "RandomState")
EXAMPLES = {name: own for name, own in (PUBLIC | MEMBERS).items() if ">>>" in (own.__doc__ or "")}


@pytest.mark.parametrize("name", PUBLIC | MEMBERS)
def test_every_name_and_argument_is_documented(name):
    member = (PUBLIC | MEMBERS)[name]
    text, short = inspect.getdoc(member), name.rpartition(".")[2]
    pages = "".join(map(text_of, (ROOT / "docs" / "reference").glob("*.md")))
    assert text and re.search(rf"^#+ (\*\w+\* )?{short}\b", pages, re.MULTILINE)
    assert name in MEMBERS or f"`{name}`" in text_of("docs/api.md")
    if name != "Checkpoint.get" and (inspect.isfunction(member) or name in ("Lazy", "Writer")):
        entries = re.findall(r"^([*\w, ]+)(?: : .*)?\n    \S", text, re.MULTILINE)
        arguments = inspect.signature(member).parameters.keys() - {"self"}
        assert arguments <= set(re.findall(r"\w+", " ".join(entries)))
        assert not arguments or "Raises\n---" in text
        assert not arguments or name in EXAMPLES or name.partition(".")[0] in WITH_ONE_EXAMPLE


def run_example(name):
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(EXAMPLES[name]), {"np": np, "tk": tk}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


WITH_TORCH = [name for name, own in EXAMPLES.items() if "import torch" in own.__doc__]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in WITH_TORCH])
def test_a_docstrings_example_runs(name):
    run_example(name)


@pytest.mark.parametrize("name", WITH_TORCH)
def test_a_docstrings_example_runs_with_torch(name, torch):
    run_example(name)


def test_the_architectures_example_makes_the_jobs_that_it_says():
    tensors = {"bias": np.ones(1024, "f4"), "weight": np.ones((2560, 1024), "f4")}
    jobs = Cutter(take_in(tk.open(tk.dumps(tensors)).cast("bf16")), True).jobs
    assert [job.size // 2048 for job in jobs] == [1, 1024, 1024, 512]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.usefixtures("compressed_tensors")
def test_the_publishing_guide_makes_models_that_compute_the_right_thing(published, peft, torch):
    from peft.utils.merge_utils import ties

    published("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    page = run(blocks("docs/publishing.md", "python"))
    load, tokens = page["AutoModelForCausalLM"].from_pretrained, torch.tensor([[504, 2643, 314]])
    with torch.no_grad():
        expected = page["live"](tokens).logits
        with page["live"].disable_adapter():
            change = (page["live"](tokens).logits - expected).norm()
        tuned = load("tuned", dtype="float32")(tokens).logits
        assert (tuned - expected).norm() < change / 10
        grown = load("grown", dtype="float32")
        assert torch.allclose(grown(tokens).logits[..., :-2], tuned, atol=1e-3)
        rows = grown.lm_head.weight
        assert torch.allclose(rows[-1], rows[:-2].mean(0), 0.01, 1e-4)
    assert page["AutoTokenizer"].from_pretrained("pruned").encode("</tool>") == [len(rows) - 1]
    query = "model.layers.{}.self_attn.q_proj.weight".format
    assert page["model"].state_dict()[query(24)].float().equal(grown.state_dict()[query(26)])
    for folder in ("slerp", "ties"):
        assert not any(load(folder, output_loading_info=True)[1].values())
        assert query(0) in tk.diff(page["base"], folder).changed

    small, report = load("small", dtype="float32", output_loading_info=True)
    with torch.no_grad():
        error = small(tokens).logits.log_softmax(-1) - tuned.log_softmax(-1)
    assert not any(report.values()) and error.norm() < tuned.log_softmax(-1).norm() / 20
    assert tk.open("small")[query(0)].dtype == "float8_e4m3fn"

    x, y = np.eye(2, dtype="f4")
    assert np.allclose(page["slerp"](x, y, 1 / 3), [3**0.5 / 2, 0.5])
    start, *tuned = torch.randn(4, 30, 20)
    expected = start + ties([own - start for own in tuned], torch.ones(3), 0.2)
    assert np.allclose(page["ties"](start.numpy(), *map(np.asarray, tuned)), expected, atol=1e-5)
    for file in Path().glob("*/model.safetensors") if sys.platform != "win32" else ():
        file.unlink()
