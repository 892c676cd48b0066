"""A tree travels with its tensors: through transforms, saves, restores and comparisons."""

import io
import json
import pickle
import random
import warnings

import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk
from tensorkeep._cli import main

TREE = {
    "net": {"fc.w": W, "rate": 0.5},
    "opt": {"state": {0: {"m": -W}}, "groups": [{"betas": (0.9, 0.99), "params": [0]}], "none": {}},
    "step": 500,
}


def dumped(tree, **options):
    tk.save_tree(tree, file := io.BytesIO(), **options)
    return file.getvalue()


def as_text(tree):
    with np.printoptions(legacy="1.13"):
        return repr(tree)


def outcome(checkpoint):
    """The tree, which must be the same directly, through a pickle and through a file."""
    sources = [checkpoint, pickle.loads(pickle.dumps(checkpoint)), tk.dumps(checkpoint)]
    first, *others = [as_text(tk.load_tree(source)) for source in sources]
    assert others == [first] * 2 and tk.verify(sources[2]).ok
    return first


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda c: c.cast("float64").cast("float32").transpose(None).transpose(None), TREE),
        (lambda c: tk.combine(np.maximum, c, c), TREE),
        (
            lambda c: c.rename(("^opt", "adam"), ("^step$", "run.step")),
            {"net": TREE["net"], "adam": TREE["opt"], "run": {"step": 500}},
        ),
        (lambda c: c.rename(("^", "all.")), {"all": TREE}),
        (lambda c: c.select("^net").rename((r"^net\.", "")), TREE["net"]),
        (lambda c: c.select("^step$", "fc"), {"net": {"fc.w": W}, "step": 500}),
        (lambda c: c.select(where="^net"), {"net": TREE["net"]}),
        (
            lambda c: c.select(exclude="^opt").select(where=lambda name, _: name != "net.fc.w"),
            {"net": {"rate": 0.5}, "step": 500},
        ),
        (
            lambda c: c.select(exclude="^opt").split("net.fc.w", ["net.a.w", "b.w"]),
            {"net": {"rate": 0.5, "a": {"w": W[:1]}}, "step": 500, "b": {"w": W[1:]}},
        ),
        (
            lambda c: tk.merge(c.select("^net"), {"x": W}, dumped({"epoch": 2})),
            {"net": TREE["net"], "epoch": 2, "x": W},
        ),
        (
            lambda c: tk.merge(c, dumped({"step": 7}), on_conflict="last").select("step"),
            {"step": 7},
        ),
    ],
)
def test_plain_values_follow_a_transform(change, expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error" if expected != {"step": 7} else "ignore")
        assert outcome(change(tk.open(dumped(TREE)))) == as_text(expected)


def test_tensors_alone_under_new_names_are_a_plain_file(reference):
    picked = tk.open(dumped(TREE)).select("fc").rename((r"^net\.", ""))
    assert tk.dumps(picked) == reference.save({"fc.w": W})


def test_any_renaming_keeps_each_leaf_under_its_new_name():
    rng, source = random.Random(0), tk.open(dumped(TREE))
    flat = {k: v for k, v in tk.flatten(TREE).items() if not k.startswith("opt.groups")}
    source = source.select(exclude="groups|none")
    parts = ["", "0", "1", "01", "net", "opt", "fc", "state", "w"]
    for _ in range(300):
        new = {".".join(rng.choices(parts, k=rng.randint(1, 4))): None for _ in range(99)}
        names = dict(zip(flat, new, strict=False))
        rules = [(f"^{old}$", f"?{i}") for i, old in enumerate(names)]
        rules += [(rf"^\?{i}$", name) for i, name in enumerate(names.values())]
        result = tk.flatten(tk.load_tree(tk.dumps(source.rename(*rules))))
        assert as_text(sorted(result.items())) == as_text(sorted((names[k], flat[k]) for k in flat))


@pytest.mark.parametrize("through_a_file", [False, True])
def test_after_a_transform_plain_values_count_as_they_did_before(through_a_file):
    source = tk.open(dumped({"old": {"w": W}, "step": 500, "rate": 0.5})).rename(("^old", "new"))
    source = tk.dumps(source) if through_a_file else source
    assert tk.restore({"new": {"w": -W}, "step": 0, "rate": 0.0}, source)[0]["step"] == 500
    with pytest.raises(tk.RestoreError) as caught:
        tk.restore({"new": {"w": -W}, "rate": "high", "turn": 0}, source)
    report = caught.value.report
    assert (report.missing, report.unused, list(report.mismatched)) == (
        ["turn"],
        ["step"],
        ["rate"],
    )


def test_an_optimizer_resumes_from_a_renamed_run_and_from_a_cast_pytorch_file(torch, tmp_path):
    def fresh():
        model = torch.nn.Linear(2, 2)
        return {"model": model, "opt": torch.optim.AdamW(model.parameters()), "step": 0}

    state = fresh() | {"step": 9}
    state["model"](torch.ones(2)).sum().backward()
    state["opt"].param_groups[0]["lr"] = 0.125
    state["opt"].step()
    plain = {k: v.state_dict() if k != "step" else v for k, v in state.items()}
    torch.save(plain, tmp_path / "run.pt")
    renamed = tk.dumps(tk.open(dumped({"run": state})).rename((r"^run\.", "")))
    for source in (renamed, tk.open(tmp_path / "run.pt").cast("float32")):
        tk.load_into(target := fresh(), source)
        assert target["step"] == 9 and target["opt"].param_groups[0]["lr"] == 0.125
        assert_same(tk.load(dumped(target)), tk.load(dumped(state)))
    with pytest.warns(tk.TensorkeepWarning, match="plain values 'opt.param_groups.0.lr'.*left out"):
        assert tk.open(tk.dumps(source)).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda c: c.rename(("^step", "w")), "w"),
        (lambda c: tk.merge(c, dumped({"step": 7})), "step"),
        (lambda c: tk.merge({"step": W}, c), "step"),
        (lambda c: c.renumber(), "l.0.p"),
    ],
)
def test_a_value_that_cannot_be_kept_is_an_error(change, lost):
    source = tk.open(dumped({"w": W, "step": 5, "l": [{"p": 1}, {"w": W, "p": 2}]}))
    for use in (tk.dumps, tk.load_tree, lambda own: tk.restore({}, own, strict=False)):
        with pytest.raises(ValueError, match=f"'{lost}'"):
            use(change(source))


def test_merge_settles_plain_values_as_it_is_told():
    a, b = dumped({"a": W, "step": 1, "same": 3}), dumped({"b": W, "step": 2, "same": 3})
    for way, step in (("first", 1), ("last", 2)):
        merged = pickle.loads(pickle.dumps(tk.merge(a, b, on_conflict=way)))
        assert (tk.load_tree(merged)["step"], tk.load_tree(merged)["same"]) == (step, 3)
    assert_same(tk.load_tree(tk.merge(a, {"step": W}, on_conflict="last"))["step"], W)
    assert tk.load_tree(tk.merge(a, {"step": W}, on_conflict="first"))["step"] == 1
    assert tk.load_tree(tk.merge(a, dumped({"b": W, "same": 3})))["same"] == 3


@pytest.mark.parametrize("tree", [[1, 2.5], [W, 3], [[1], {"w": W}], [], (1, W)])
def test_a_root_that_is_a_list_is_restored(tree):
    def blank(node):
        if isinstance(node, dict):
            return {key: blank(value) for key, value in node.items()}
        return type(node)(map(blank, node)) if isinstance(node, (list, tuple)) else node * 0

    assert as_text(tk.restore(blank(tree), dumped(tree))[0]) == as_text(tree)
    if isinstance(tree, list):
        tk.load_into(target := blank(tree), dumped(tree))
        assert as_text(target) == as_text(tree)


def test_diff_and_inspect_show_plain_values(tmp_path, capsys):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    tk.save_tree({"w": W, "step": 1, "loss": float("nan"), "old": b"x", "on": 1}, a)
    tk.save_tree({"w": W, "step": 2, "loss": float("nan"), "on": True}, b)
    result = tk.diff(a, b)
    assert not result.equal and not result.changed
    assert tk.diff(a, a).equal and tk.diff(a, tk.load(b)).equal
    with pytest.raises(TypeError, match="`equal`"):
        bool(result)
    assert result.plain_a == {"step": 1, "old": b"x", "on": 1}
    assert result.plain_b == {"step": 2, "on": True}
    assert (main(["diff", a, b]), main(["inspect", a])) == (1, 0)
    lines = capsys.readouterr().out.splitlines()
    assert {"value step: 1 -> 2", "value old: b'x' -> (absent)", "value: step = 1"} <= set(lines)
    assert main(["diff", a, b, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["plain_b"] == {"step": 2, "on": True}
    assert main(["inspect", a, "--json"]) == 0
    values = json.loads(capsys.readouterr().out)["values"]
    assert values == {"step": 1, "loss": "nan", "old": "b'x'", "on": 1}


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"500", b"900"), (b'keep.tree":', b'keeq.tree":'), (b'tied\\":\\"a', b'tied\\":\\"b')],
)
def test_checksums_cover_plain_values_and_ties(old, new):
    data = dumped({"a": W, "b": -W, "tied": W, "step": 500}, checksums=True)
    at = data.rindex(old)
    data = data[:at] + new + data[at + len(new) :]
    assert "plain values or its ties are damaged" in tk.verify(data).problems[0]
    with pytest.raises(tk.ChecksumError, match="repair=True"):
        tk.open(data)
    with pytest.warns(tk.TensorkeepWarning, match="damaged"):
        assert_same(tk.load(data, repair=True)["b"], -W)


def test_a_tree_with_no_tensor_has_checksums_too():
    assert not tk.verify(dumped({"step": 500}, checksums=True).replace(b",500]", b",900]")).ok
