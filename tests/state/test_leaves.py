"""Ordinary state comes back as it was."""

import gc
import io
import json
import random
import weakref
from argparse import Namespace
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, header_of, run_python

import tensorkeep as tk


def saved(tree):
    tk.save_tree(tree, file := io.BytesIO())
    return file.getvalue()


def version_of(tree):
    return json.loads(header_of(saved(tree))["__metadata__"]["tensorkeep.tree"])["version"]


LEAVES = [
    ({1, "a", (2, 3), None, b"x"}, set()),
    (frozenset({1.5}), frozenset()),
    (deque([1, 2.5, "x"], 5), deque(maxlen=5)),
    (deque(range(300)), deque()),
    (Namespace(lr=0.1, sizes=[1, 2]), Namespace()),
    ({(1, "a"): 2, ((),): 3}, {}),
]


@pytest.mark.parametrize(("value", "fresh"), LEAVES, ids=lambda value: type(value).__name__)
def test_a_new_kind_of_leaf_survives_every_reader_and_a_transform(value, fresh):
    data = saved({"w": W, "x": value})
    assert version_of({"x": value}) == 3
    for source in (data, tk.dumps(tk.open(data).cast("float64"))):
        target = {"w": -W, "x": fresh}
        for tree in (tk.load_tree(source), tk.restore(target, source)[0]):
            assert type(tree["x"]) is type(value) and tree["x"] == value
    tk.load_into(target, data)
    assert target["x"] == value and (target["x"] is fresh or type(fresh) is frozenset)
    assert getattr(target["x"], "maxlen", 0) == getattr(value, "maxlen", 0)


def test_the_oldest_version_that_can_say_it_all_is_written():
    assert [version_of(t) for t in ({"a": [1, W]}, {"a": Path("x")}, {"a": {1}})] == [1, 2, 3]


GENERATORS = {
    "random": (random.Random, lambda own: own.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda own: own.randn()),
    **{
        name: (
            lambda seed, name=name: np.random.Generator(getattr(np.random, name)(seed)),
            lambda own: own.integers(1 << 30, dtype="u4"),
        )
        for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    },
}


def check_generator(make, draw, **options):
    draw(old := make(1))  # which leaves half of a pair in its cache
    data, target = saved({"g": old}), {"g": (fresh := make(2))}
    others = [tk.load_tree(data, **options)["g"], tk.restore(target, data)[0]["g"]]
    tk.load_into(target, data)
    expected = [draw(old) for _ in range(3)]
    assert all([draw(own) for _ in range(3)] == expected for own in [fresh, *others])


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_where_it_was(name):
    check_generator(*GENERATORS[name])
    with pytest.raises(tk.RestoreError, match="in the template"):
        other = GENERATORS["PCG64" if name != "PCG64" else "SFC64"][0](0)
        tk.load_into({"g": other}, saved({"g": GENERATORS[name][0](0)}))


def test_torchs_generators_and_devices(torch):
    def draw(own):
        return torch.randn((), generator=own).item()

    check_generator(lambda seed: torch.Generator().manual_seed(seed), draw, framework="torch")
    tk.load_into(target := {"d": torch.device("cpu")}, data := saved({"d": torch.device("cuda:1")}))
    assert target == {"d": torch.device("cuda:1")} and tk.load_tree(data) == {"d": "cuda:1"}


def test_random_state_is_that_of_all_the_global_generators(torch):
    def draw():
        return random.random(), np.random.randn(), torch.rand(()).item()

    draw()
    data, expected = saved({"rng": tk.RandomState()}), draw()
    tk.load_into({"rng": tk.RandomState()}, data)
    assert draw() == expected


def test_what_grew_or_changed_its_type_comes_back(torch):
    class Meter:
        def __init__(self, **state):
            self.state = {"sum": 0, "history": None, "by_name": {}} | state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    old = {"best": 0.5, "seen": {"a": 1, 2: W}, "counts": Counter("aab"), "t": torch.ones(1)}
    old["meter"] = Meter(sum=0.5, history=W, by_name={"x": torch.ones(2)})
    new = {"best": 0, "seen": defaultdict(int), "counts": Counter(), "t": torch.zeros(1)}
    new["meter"] = meter = Meter()
    tk.load_into(new, saved(old))
    assert (new["best"], new["counts"], new["seen"]["unseen"]) == (0.5, old["counts"], 0)
    assert type(new["seen"][2]) is type(meter.state["history"]) is np.ndarray
    assert meter.state["sum"] == 0.5 and meter.state["by_name"]["x"].equal(torch.ones(2))


@pytest.mark.parametrize("odd", [7, 2**70, float("inf"), None, "x"])
def test_a_long_list_is_the_same_as_a_short_one(odd):
    for values in ([*range(500), odd], [*np.linspace(0, 1, 500).tolist(), odd]):
        tk.load_into(target := {"order": []}, saved({"order": values}))
        assert repr(target["order"]) == repr(values)


def test_no_cycle_keeps_a_tree_or_a_file_alive(tmp_path):
    path = tmp_path / "file"

    def background(tree):
        with tk.BackgroundSaver() as saver:
            saver.save_tree(tree, path)

    def managed(tree):
        with tk.CheckpointManager(tmp_path / "run", reuse=True, keep=1, overwrite=True) as manager:
            for step in range(3):
                manager.save(step, tree)
            manager.load_into(tree)

    works = [
        lambda tree: tk.save_tree(tree, path),
        lambda tree: tk.load_into(tree, path),
        lambda tree: tk.restore(tree, path),
        lambda tree: tk.load_tree(path, mode="copy"),
        lambda tree: tk.dumps(tk.open(path).rename(("w", "v"))),
        lambda tree: tk.unflatten(tk.flatten(tree)),
        background,
        managed,
    ]
    for work in works * 2:  # the first round imports
        gc.collect()
        gc.disable()
        try:
            tree = {"w": W.copy(), "own": tk.PerRank([1, 2]), "q": deque([1])}
            work(tree)
            alive = weakref.ref(tree["w"])
            del tree
            gc.set_debug(gc.DEBUG_SAVEALL)
            assert alive() is None
            gc.collect()
            assert not [own for own in gc.garbage if "tensorkeep" in type(own).__module__]
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()


def test_jax_leaves_get_buffers_of_their_own_and_keys_stay_typed(jax):
    zeros, key = jax.numpy.zeros(3), jax.random.key(1, impl="rbg")
    data = saved({"mu": zeros, "nu": zeros, "key": key})
    template = {"mu": zeros + 1, "nu": zeros + 2, "key": jax.random.key(0, impl="rbg")}
    for own in (template, jax.eval_shape(lambda: template)):
        state, _ = tk.restore(own, data)
        assert state["key"] == key and state["key"].dtype == key.dtype
        jax.jit(lambda state: state, donate_argnums=0)(state)  # which refuses a shared buffer
    assert tk.load_tree(data, framework="jax")["key"] == key
    with pytest.raises(tk.RestoreError, match="unsafe_rbg"):
        tk.restore(template | {"key": jax.random.key(0, impl="unsafe_rbg")}, data)


def test_an_abstract_mesh_is_honoured_or_warned_of(jax, path):
    tk.save({"w": W}, path)
    code = """
        import os, sys, warnings
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, tensorkeep as tk
        mesh = jax.make_mesh((2,), ("x",))
        place = jax.NamedSharding(mesh.abstract_mesh, jax.P("x"))
        template = {"w": jax.ShapeDtypeStruct((2, 3), "float32", sharding=place)}
        with jax.set_mesh(mesh):
            print(tk.restore(template, sys.argv[1])[0]["w"].addressable_shards[1].data.tolist())
        with warnings.catch_warnings(record=True) as heard:
            tk.restore(template, sys.argv[1])
        print(heard[0].message)
    """
    shard, warning = run_python(code, path).splitlines()
    assert shard == str(W[1:].tolist()) and "jax.set_mesh" in warning


def test_per_rank_parts_of_another_number_of_ranks_keep_the_templates_value_only_if_told_to():
    data = saved({"w": W, "own": {"ranks": 2, "per_rank": {0: {"at": 5}, 1: {"at": W}}}})
    target = {"w": -W, "own": tk.PerRank({"at": 0})}
    with pytest.raises(tk.RestoreError, match=r"each of 2 ranks.*on_resize='keep'"):
        tk.load_into(target, data)
    target["own"] = tk.PerRank({"at": 0}, on_resize="keep")
    tk.load_into(target, data)
    assert_same(target["w"], W)
    assert target["own"].value == {"at": 0}
