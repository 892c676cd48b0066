import re

import numpy as np
import pytest
from support import CountingFile, W, assert_same

import tensorkeep as tk


def named(*names):
    return tk.open({name: W + i for i, name in enumerate(names)})


def test_select_takes_patterns_exclusions_and_predicates():
    checkpoint = tk.open({"a.weight": W, "a.bias": W[0], "b.weight": W.T})
    assert list(checkpoint.select("^b", re.compile("bias"))) == ["a.bias", "b.weight"]
    assert list(checkpoint.select(exclude="bias")) == ["a.weight", "b.weight"]
    assert list(checkpoint.select("weight", exclude=["^b", "x"])) == ["a.weight"]
    assert list(checkpoint.select(where=lambda name, info: info.shape[0] == 3)) == [
        "a.bias",
        "b.weight",
    ]
    with pytest.raises(ValueError, match="Globs"):
        checkpoint.select("*.weight")


def test_rules_apply_in_order_and_keep_the_source_name():
    renamed = named("enc.0.w", "x").rename(
        (r"enc\.(\d)", r"e\1"), str.upper, ("E0", lambda m: m[0] + "!")
    )
    assert {name: info.source_name for name, info in renamed.infos.items()} == {
        "E0!.W": "enc.0.w",
        "X": "x",
    }
    assert_same(named("a", "b").rename(("a", "t"), ("b", "a"), ("t", "b")), {"b": W, "a": W + 1})


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (("a", "b"), ValueError, "'a' and 'b' would collide"),
        (("zzz", "b"), ValueError, "'zzz' matches no name"),
        (("(a)", "x$1"), ValueError, r"Write \\1"),
        (("a", r"\2"), ValueError, "not valid"),
        ("ab", TypeError, "pair"),
        (lambda name: None, TypeError, "not a string"),
    ],
)
def test_a_bad_rule_is_refused(rule, error, message):
    with pytest.raises(error, match=message):
        named("a", "b").rename(rule)


def test_a_rule_may_match_nothing_when_not_strict():
    assert list(named("a").rename(("zzz", "b"), strict=False)) == ["a"]


def test_renumber_closes_gaps_under_each_parent():
    checkpoint = named("l.10.b.5.w", "l.2.b.3.w", "l.2.b.7.w", "m.4.w", "fc2.w").renumber()
    assert list(checkpoint) == ["l.1.b.0.w", "l.0.b.0.w", "l.0.b.1.w", "m.0.w", "fc2.w"]


def test_tie_adds_an_alias():
    assert tk.open(tk.dumps(named("a").tie("b", "a"))).aliases == {"b": "a"}
    with pytest.raises(ValueError, match="collide"):
        named("a", "b").tie("b", "a")
    with pytest.raises(KeyError, match="'c'"):
        named("a").tie("b", "c")


def test_split_and_concat_keep_their_place_and_source():
    parts = named("first", "qkv", "last").split("qkv", ["q", "k", "v"], axis=1)
    assert list(parts) == ["first", "q", "k", "v", "last"]
    assert_same(parts["k"], W[:, 1:2] + 1)
    assert parts.infos["k"].source_name == "qkv"
    assert parts.concat(["first", "last"], "both").infos["both"].source_name == "first+last"


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda c: c.split("a", ["x", "y"], axis=1), "length 3.*2 equal parts"),
        (lambda c: c.split("a", {"x": 3, "y": -1}), "does not split"),
        (lambda c: c.split("a", []), "does not split"),
        (lambda c: c.split("a", ["x", "b"]), "collide"),
        (lambda c: c.split("a", ["x"], axis=2), "no axis 2"),
        (lambda c: c.transpose("a").concat(["a", "b"], "c"), "must agree"),
        (lambda c: c.cast("f2", where="a").concat(["a", "b"], "c"), "must agree"),
        (lambda c: c.transpose("a", (0, 0)), "do not reorder"),
        (lambda c: c.transpose("zzz"), "matches no name"),
        (lambda c: c.map(np.ravel)["a"], r"returned F32 \[6\] for tensor 'a'"),
        (lambda c: c.map(np.isnan)["a"], "returned BOOL"),
    ],
)
def test_a_transform_that_does_not_fit_says_why(transform, message):
    with pytest.raises(ValueError, match=message):
        transform(named("a", "b"))


def test_map_may_change_dtype_and_shape():
    result = named("a", "b").map(
        lambda x: x.sum(0) > 4, where="a", dtype=bool, shape=lambda s: s[1:]
    )
    assert_same(result, {"a": np.array([False, True, True]), "b": W + 1})


def test_a_function_that_works_in_place_cannot_change_its_source(path):
    tk.save({"w": W}, path)
    doubled = tk.open(path, mode="writable").map(lambda x: np.multiply(x, 2, out=x))
    for _ in range(2):
        assert_same(doubled["w"], W * 2)


def test_transforms_read_nothing_and_slices_read_little():
    big = np.arange(600_000, dtype="f4").reshape(600, 1000)
    file = CountingFile(tk.dumps({"a.0": big, "b.2": -big}))
    checkpoint = (
        tk.open(file).select(".").renumber().rename(("0", "w")).cast("float64").tie("t", "a.w")
    )
    checkpoint = (
        checkpoint.concat(["a.w", "b.w"], "c")
        .split("c", ["x", "y", "z"])
        .transpose("y")
        .map(abs, where="t")
    )
    checkpoint = checkpoint.adapt(lambda c: c.select("y|t"))
    assert file.count == 512
    assert_same(checkpoint.sliced("y")[:, 199:201], np.stack([big[-1], -big[0]], 1).astype("f8"))
    assert file.count == 512 + 8000


def test_an_adapter_must_return_a_checkpoint():
    with pytest.raises(TypeError, match="returned a dict"):
        named("a").adapt(dict)


@pytest.mark.parametrize(
    ("between", "start"),
    [
        (lambda c: c, "layers"),
        (lambda c: c.rename(("layers", "net.blocks")), "net.blocks"),
        (lambda c: c.rename(lambda name: name.replace("layers", "h")).cast("float64"), "h"),
    ],
)
def test_after_a_select_renumber_closes_only_the_lists_that_lost_an_entry(between, start):
    tensors = {f"layers.{i}.mlp.{j}.w": W + i + j / 10 for i in range(3) for j in (0, 2)}
    pruned = between(tk.open(tensors).select(exclude=r"layers\.1\.")).renumber()
    assert list(pruned) == [f"{start}.{i}.mlp.{j}.w" for i in (0, 1) for j in (0, 2)]
    assert (pruned[f"{start}.1.mlp.2.w"] == tensors["layers.2.mlp.2.w"]).all()


def test_renumber_asks_for_a_pattern_where_a_rename_hides_which_list_lost_an_entry():
    pruned = tk.open({f"a.{i}.w": W for i in range(3)}).select(exclude="1").rename(("^", "x.0."))
    with pytest.raises(ValueError, match=r"renumber\(pattern\)"):
        pruned.renumber()
    assert list(pruned.renumber(r"a\.(\d+)")) == ["x.0.a.0.w", "x.0.a.1.w"]
