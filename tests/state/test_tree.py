import collections
import copy
import dataclasses
import enum

import numpy as np
import pytest
from support import DTYPES, W, assert_same

import tensorkeep as tk

Pair = collections.namedtuple("Pair", "left right")


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


@dataclasses.dataclass(frozen=True)
class State:
    params: dict
    pair: Pair
    phase: Phase
    step: int
    losses: list


def state(scale, phase=Phase.MAIN, losses=(1.5, 0.5)):
    params = collections.OrderedDict(
        layers=[{"w": W * scale}], table={3: (np.float32(scale), None)}
    )
    return State(params, Pair(W[0] * scale, "text" * scale), phase, 100 * scale, list(losses))


def test_flatten_and_unflatten():
    tree = {"layers": [{"w": W}, {"w": W.T}], "gaps": {"0": 1, "2": 2}, "step": 3}
    flat = tk.flatten(tree)
    assert (
        list(flat) == ["layers.0.w", "layers.1.w", "gaps.0", "gaps.2", "step"]
        and flat["layers.0.w"] is W
    )
    assert repr(tk.unflatten(flat)) == repr(tree)
    assert list(tk.flatten(state(1))) == [
        "params.layers.0.w",
        "params.table.3.0",
        "params.table.3.1",
        "pair.left",
        "pair.right",
        "phase",
        "step",
        "losses.0",
        "losses.1",
    ]


@pytest.mark.parametrize("tree", [{"a.b": W, "a": {"b": W}}, {0: W, "0": W}])
def test_colliding_paths_are_refused(tree, path):
    for function in (tk.flatten, lambda tree: tk.save_tree(tree, path)):
        with pytest.raises(ValueError, match="collide"):
            function(tree)
    for flat in ({"a": 1, "a.b": 2}, {"a.b": 1, "a": 2}):
        with pytest.raises(ValueError, match="collides"):
            tk.unflatten(flat)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8, "checksums": True}])
def test_load_tree_returns_what_was_saved_in_plain_containers(dest, options):
    extras = {
        "empty": [{}, [], ()],
        "a.b": {"": -0.0},
        -1: [float("nan"), True, -(2**200), 1e308, "\0é"],
    }
    tk.save_tree({"state": state(2), **extras}, dest, **options)
    plain = {
        "params": {"layers": [{"w": W * 2}], "table": {3: (np.float32(2), None)}},
        "pair": {"left": W[0] * 2, "right": "texttext"},
        "phase": "main",
        "step": 200,
        "losses": [1.5, 0.5],
    }
    assert repr(tk.load_tree(dest)) == repr({"state": plain, **extras})


@pytest.mark.parametrize("tree", [W, None, [W, W], {}])
def test_any_root_round_trips(tree, path):
    tk.save_tree(tree, path)
    assert repr(tk.load_tree(path)) == repr(tree)


def test_the_record_follows_a_checkpoint(path):
    tk.save_tree({"layers": (W,), "step": 1}, path)
    tk.set_metadata(path, {"a": "1"})
    assert tk.load_tree(tk.dumps(tk.open(path), metadata={}))["step"] == 1
    renamed = tk.dumps(tk.open(path).rename(("layers", "l")))
    assert repr(tk.load_tree(renamed)) == repr({"l": (W,), "step": 1})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [range(2)]}, "'a.0' is a range"),
        ({"a": {1.5: W}}, "key 1.5"),
        ({True: W}, "key True"),
    ],
)
def test_what_a_tree_cannot_hold_is_named(tree, message, path):
    with pytest.raises(TypeError, match=message):
        tk.save_tree(tree, path)


def test_restore_gives_the_templates_types_and_leaves_it_alone(path):
    tk.save_tree(state(2), path)
    template = state(1, Phase.WARM, losses=[])
    before = copy.deepcopy(template)
    restored, report = tk.restore(template, path)
    assert repr(restored) == repr(state(2)) and repr(template) == repr(before)
    assert restored.pair.left.flags.writeable and "pair.left" in report.loaded


def test_restore_casts_to_the_templates_dtypes_with_a_range_check():
    template = {
        "w": np.zeros((2, 3), DTYPES["BF16"]),
        "n": np.zeros(1, "i1"),
        "step": 0,
        "name": "kept",
    }
    restored, _ = tk.restore(template, {"w": W, "n": np.array([5]), "step": np.array(7)})
    assert_same(restored["w"], W.astype(DTYPES["BF16"]))
    assert (restored["n"].dtype, restored["step"], restored["name"]) == ("i1", 7, "kept")
    with pytest.raises(ValueError, match="'n' holds 500"):
        tk.restore({"n": template["n"]}, {"n": np.array([500])})


def test_restore_reports_everything_at_once():
    template = {"encoder": {"kernel": W * 0}, "shape": W.T, "kind": W.astype(int), "fine": W * 0}
    source = {"encoder.kernels": W, "shape": W, "kind": W, "fine": W}
    with pytest.raises(tk.RestoreError, match=r"Did you mean 'encoder\.kernels'") as caught:
        tk.restore(template, source)
    restored, report = tk.restore(template, source, strict=False)
    assert report == caught.value.report
    assert (report.loaded, report.missing, report.unused) == (
        ["fine"],
        ["encoder.kernel"],
        ["encoder.kernels"],
    )
    assert list(report.mismatched) == ["shape", "kind"] and "[2, 3]" in report.mismatched["shape"]
    assert_same(tk.flatten(restored), tk.flatten(template) | {"fine": W})


def test_plain_values_are_matched_too(path):
    tk.save_tree({"step": "late", "phase": "over", "extra": 1}, path)
    _, report = tk.restore({"step": 0, "phase": Phase.WARM, "lr": 0.1}, path, strict=False)
    assert (list(report.mismatched), report.missing, report.unused) == (
        ["step", "phase"],
        ["lr"],
        ["extra"],
    )


def test_restore_into_torch_and_jax(torch, jax):
    template = {
        "p": torch.nn.Parameter(torch.zeros(2, 3, dtype=torch.bfloat16)),
        "meta": torch.empty(2, 3, device="meta"),
        "j": jax.numpy.zeros((2, 3), "float16"),
        "abstract": jax.ShapeDtypeStruct((2, 3), "float32"),
    }
    restored, _ = tk.restore(template, dict.fromkeys(template, W))
    assert type(restored["p"]) is torch.nn.Parameter and restored["p"].dtype == torch.bfloat16
    assert isinstance(restored["abstract"], jax.Array) and restored["j"].dtype == "float16"
    assert all(value.tolist() == W.tolist() for value in restored.values())
