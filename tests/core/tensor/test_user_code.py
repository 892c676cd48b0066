"""A caller's function may be random, so one save or load runs it once for each tensor."""

import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk

pytestmark = pytest.mark.usefixtures("tiny_chunks")
lora = tk.adapters.lora


class Draws:
    """Makes a Lazy of an array, which is only that array on the first run."""

    def __init__(self, rows=None):
        self.runs, self.rows = 0, rows

    def __call__(self, array):
        runs = []

        def produce():
            runs.append(None)
            self.runs += 1
            values = array if len(runs) == 1 else np.zeros_like(array)
            return values if not self.rows or not array.ndim else self.blocks(values)

        return tk.Lazy(array.dtype, array.shape, produce)

    def blocks(self, values):
        buffer = np.empty_like(values[: self.rows])
        for start in range(0, len(values), self.rows):
            part = buffer[: len(values) - start]
            part[...] = values[start : start + self.rows]
            yield part


def numbers(*shape, dtype="f4"):
    return (np.random.default_rng(len(shape)).integers(1, 9, shape)).astype(dtype)


def with_lora(wrap, **more):
    factors = {"m.lora_A.weight": numbers(2, 30), "m.lora_B.weight": numbers(20, 2)} | more
    adapter = lora({name: wrap(value) for name, value in factors.items()})
    return tk.open({"m.weight": wrap(numbers(20, 30))}).adapt(adapter)


def with_fp8(wrap, scale):
    tensors = {"w": numbers(20, 30, dtype=ml_dtypes.float8_e4m3fn), "w_scale": scale}
    config = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    return tk.open({k: wrap(v) for k, v in tensors.items()}).dequantize("float32", config=config)


def tied(wrap):
    return tk.open(dict.fromkeys("ab", wrap(numbers(20, 30))))


def deep(checkpoint):
    for _ in range(30):
        checkpoint = tk.combine(np.maximum, checkpoint, checkpoint)
    return checkpoint


WITHIN_ONE_TENSOR = {
    "lora": with_lora,
    "lora, transposed": lambda wrap: with_lora(wrap).transpose("m"),
    "one scale": lambda wrap: with_fp8(wrap, np.array(0.5, "f4")),
    "block scales": lambda wrap: with_fp8(wrap, numbers(3, 2)),
    "block scales, transposed": lambda wrap: with_fp8(wrap, numbers(3, 2)).transpose("w"),
    "concat of a tie": lambda wrap: tied(wrap).concat(["a", "b"], "c"),
    "side by side": lambda wrap: tied(wrap).concat(["a", "b"], "c", axis=1),
    "a long chain": lambda wrap: deep(tied(wrap).select("a")).map(abs),
}
ACROSS_TENSORS = {
    "dora": lambda wrap: with_lora(wrap, **{"m.lora_magnitude_vector": numbers(20)}),
    "split": lambda wrap: tied(wrap).select("a").split("a", list("xyz"), axis=1),
    "names": tied,
    "untied": lambda wrap: tied(wrap).cast("float16", where="a"),
    "mapped and not": lambda wrap: tied(wrap).map(abs, where="b"),
    "mapped twice": lambda wrap: tied(wrap).map(abs, where="a").map(np.negative, where="b"),
}
SINKS = {
    "load": lambda source, path: tk.load(source),
    "shards": lambda source, path: (
        tk.save(source, path, max_shard_size=1, dedup="none") and tk.load(path)
    ),
    "restore": lambda source, path: tk.restore(
        {name: np.empty(info.shape, info.dtype) for name, info in source.infos.items()}, source
    )[0],
}


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.parametrize(
    ("kind", "rows"),
    [(kind, rows) for kind in WITHIN_ONE_TENSOR for rows in (None, 3)]
    + [(kind, None) for kind in ACROSS_TENSORS],
)
def test_a_function_runs_once_however_its_result_is_used(kind, rows, sink, tmp_path):
    make, made = (WITHIN_ONE_TENSOR | ACROSS_TENSORS)[kind], []
    expected = tk.load(make(lambda array: made.append(array) or array))
    assert_same(SINKS[sink](make(draws := Draws(rows)), tmp_path), expected)
    assert draws.runs == len(made)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_it_runs_once_on_the_way_into_a_framework(name, torch, jax, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.frameworks.jax._BATCH_BYTES", 1)
    loaded = tk.load(ACROSS_TENSORS["split"](draws := Draws()), framework=name)
    assert_same(np.concatenate(list(map(np.asarray, loaded.values())), 1), numbers(20, 30))
    assert draws.runs == 1


def test_blocks_run_once_for_each_part_and_each_save_runs_afresh():
    tk.load(ACROSS_TENSORS["split"](draws := Draws(rows=3)))
    assert draws.runs == 3
    source = ACROSS_TENSORS["split"](draws := Draws())
    assert tk.load(source)["x"].all() and not tk.load(source)["x"].any() and draws.runs == 2


@pytest.mark.parametrize("concurrent", [False, True])
def test_map_runs_once_for_tied_names_and_two_calls_make_no_tie(concurrent, tmp_path):
    calls, lock = [], threading.Lock()

    def noisy(array):
        with lock:
            calls.append(None)
            return array + len(calls)

    source = tk.open({"a": W, "b": W})
    once = source.map(noisy, concurrent=concurrent)
    tk.save(once, tmp_path, dedup="none", max_shard_size=1)
    assert_same(tk.load(tmp_path), {"a": W + 1, "b": W + 1})
    assert once.aliases == {"b": "a"}
    assert not source.map(noisy, where="a").map(noisy, where="b").aliases
    assert not tk.combine(abs, tk.combine(abs, source, where="a"), where="b").aliases


def test_a_shared_result_is_freed_after_its_last_use(monkeypatch):
    from tensorkeep._core.tensor.user_code import Cursor

    held, alive, take_whole = [], [], Cursor.take_whole

    def noting(*arguments):
        held.append(weakref.ref(whole := take_whole(*arguments)))
        return whole

    def produce():
        gc.collect()
        alive.append(sum(result() is not None for result in held))
        return numbers(20, 30)

    monkeypatch.setattr(Cursor, "take_whole", noting)
    source = tk.open({name: tk.Lazy("float32", (20, 30), produce) for name in "abc"})
    for name in "abc":
        source = source.split(name, [f"{name}0", f"{name}1"])
    tk.dumps(source)
    assert len(held) == 3 and alive == [0, 0, 0]


def test_a_failure_of_a_shared_function_blocks_no_thread():
    source = tk.open({"w": numbers(20, 30)}).map(lambda _: 1 / 0, concurrent=True)
    with pytest.raises(ZeroDivisionError):
        tk.dumps(source.split("w", list("abcd")))


def test_dora_follows_a_change_to_the_callers_arrays():
    arrays = []
    source = ACROSS_TENSORS["dora"](lambda array: arrays.append(array) or array)
    source["m.weight"]
    arrays[-1] *= 3
    assert np.allclose(np.linalg.norm(source["m.weight"], axis=1), numbers(20))


def damaged(tensors, name):
    data = tk.dumps(tensors, checksums=True)
    assert data.count(tensors[name].tobytes()) == 1
    return data.replace(
        tensors[name].tobytes(), tensors[name].reshape(-1)[::-1].tobytes()[:-1] + b"\0"
    )


GPTQ = {
    "m.qweight": np.full((1, 8), 0x76543210, "i4"),
    "m.qzeros": np.full((2, 1), 0x11111111, "i4"),
    "m.scales": np.ones((2, 8), "f2"),
    "m.g_idx": np.array([0, 0, 0, 0, 1, 1, 1, 1], "i4"),
}
FACTORS = {"m.lora_A.weight": numbers(2, 3), "m.lora_B.weight": numbers(2, 2)}


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("w_scale", {"w": W.astype(ml_dtypes.float8_e4m3fn), "w_scale": np.array(0.3125, "f4")}),
        ("m.g_idx", GPTQ),
        ("m.alpha", FACTORS | {"m.alpha": np.array(0.3125, "f4")}),
        ("m.lora_magnitude_vector", FACTORS | {"m.lora_magnitude_vector": W[0, 1:] / 7}),
    ],
)
def test_damage_to_any_tensor_that_a_value_comes_from_is_found(name, tensors):
    def transformed(data, **options):
        source = tk.open(data, **options)
        if "m.lora_A.weight" in tensors:
            return tk.open({"m.weight": W}).adapt(lora(source))
        method = "gptq" if tensors is GPTQ else "fp8"
        return source.dequantize(config={"quant_method": method, "bits": 4, "group_size": 4})

    assert tk.verify(tk.dumps(transformed(tk.dumps(tensors, checksums=True)), checksums=True)).ok
    data = damaged(tensors, name)
    assert name in tk.verify(transformed(data, verify=False)).problems[0]
    with pytest.raises(tk.ChecksumError, match=name):
        tk.dumps(transformed(data, verify=False).transpose("w"), checksums=True)
    with pytest.raises(tk.ChecksumError, match=name):
        tk.load(transformed(data))


def test_a_concurrent_lazy_runs_once_for_all_its_parts():
    lazy = (draws := Draws())(numbers(20, 30))
    lazy.concurrent = True
    assert all(part.all() for part in tk.load(tk.open({"w": lazy}).split("w", list("ab"))).values())
    assert draws.runs == 1
