"""`apply_delta`, and the example that is built on it."""

import io
import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import Web, serving
from support import assert_same, gpu_only, posix_only, torch_to_numpy

import tensorkeep as tk
from tensorkeep._deltas import codes

EXAMPLE = Path(__file__).parents[2] / "examples" / "weight_sync.py"


def delta_of(new, base, **options):
    file = io.BytesIO()
    tk.save_delta(new, file, base=base, **options)
    return file.getvalue()


def state(step):
    a, b = np.arange(600, dtype="i4").reshape(20, 30), np.arange(300.0)
    for i in range(step):
        a[i::7, ::5] += 1
        b[i::50] += 1
    return {"a": a, "b": b, "same": np.ones(5), "empty": np.ones((0, 2)), "n": np.array(step)}


def test_arrays_of_any_layout_change_where_they_lie(tiny_chunks):
    fused = np.zeros((20, 60), "i4")
    fused[:, ::2] = fused[:, 1::2] = state(0)["a"]
    live = state(0) | {"a": fused[:, ::2], "c": fused[:, 1::2], "b": state(0)["b"].astype(">f8")}
    delta = delta_of(state(1) | {"c": state(2)["a"]}, live)
    for _ in range(2):
        tk.apply_delta(live, delta)
        assert_same(tk.load(live), state(1) | {"c": state(2)["a"]})
        assert_same(fused[:, 1::2], state(2)["a"])


@pytest.mark.parametrize("most_held", [0, 1 << 20])
def test_a_failure_changes_nothing(tiny_chunks, monkeypatch, most_held):
    monkeypatch.setattr("tensorkeep._deltas.applying._MOST_HELD", most_held)
    delta = delta_of(state(1), state(0))
    almost, b = state(0), state(0)["b"]
    almost["b"][-1] = 0
    for live, source, error, text in [
        (almost, delta, tk.ChecksumError, "another base"),
        (state(0) | {"same": np.zeros(5)}, delta, tk.ChecksumError, "another base"),
        (state(0), delta_of(state(2), state(1)), tk.ChecksumError, "skipped"),
        (state(0), delta[:-1] + b"!", tk.ChecksumError, "damaged"),
        (state(0), delta[:-1], tk.FormatError, ""),
        (state(0) | {"x": np.ones(1)}, delta, ValueError, "Only in the target: 'x'"),
        (state(0), delta_of(state(1) | {"x": np.ones(1)}, state(0)), ValueError, "delta: 'x'"),
        (state(0) | {"n": np.array(0.0)}, delta, ValueError, "is F64"),
        (state(0) | {"b": b, "same": b[:5]}, delta, ValueError, "overlap"),
        (state(0) | {"n": np.int64(0)}, delta, TypeError, "read-only"),
        ({"b": b, "c": b}, delta_of({"b": b + 1, "c": b}, {"b": b, "c": b}), ValueError, "ties"),
    ]:
        before = tk.dumps(live)
        with pytest.raises(error, match=text or None):
            tk.apply_delta(live, source)
        assert tk.dumps(live) == before
    with pytest.raises(TypeError, match="comes first"):
        tk.apply_delta(delta, state(0))


def test_ties_on_one_side_only_and_plain_values():
    old, new = state(0)["a"], state(1)["a"]
    for dedup, tie in itertools.product(("tied", "none"), (False, True)):
        live = {"a": (own := old.copy()), "b": own if tie else old.copy()}
        delta = delta_of({"a": new, "b": new, "step": 1}, {"a": old, "b": old}, dedup=dedup)
        tk.apply_delta(live, delta)
        assert_same(live, {"a": new, "b": new})
    tk.apply_delta({"a": (own := old.copy()), "head": own}, delta_of({"a": new}, {"a": old}))
    assert_same(own, new)


def test_after_ctrl_c_at_any_block_the_same_delta_finishes_the_job(tiny_chunks, monkeypatch):
    delta, apply, half_done = delta_of(state(1), state(0)), codes.apply, 0
    for at in itertools.count():
        live, calls = state(0), itertools.count()

        def interrupted(*arguments, at=at, calls=calls):
            if next(calls) == at:
                raise KeyboardInterrupt
            apply(*arguments)

        monkeypatch.setattr(codes, "apply", interrupted)
        try:
            tk.apply_delta(live, delta)
            break
        except KeyboardInterrupt:
            half_done += tk.dumps(live) != tk.dumps(state(0))
        tk.apply_delta(live, delta)
        assert_same(live, state(1))
    assert half_done > 5


@pytest.mark.parametrize("most_held", [0, 1 << 20])
def test_a_delta_from_a_server_is_fetched_once(aiohttp, fsspec, monkeypatch, most_held):
    monkeypatch.setattr("tensorkeep._deltas.applying._MOST_HELD", most_held)
    rng = np.random.default_rng(0)
    live, new = ({"w": rng.random(100_000)} for _ in "ab")
    with serving(Web) as server:
        server.files |= {"new": tk.dumps(new), "old": tk.dumps(live)}
        delta = server.files["d"] = delta_of(f"{server.url}/new", f"{server.url}/old")
        assert_same(tk.open(f"{server.url}/old").adapt(tk.adapters.delta(f"{server.url}/d")), new)
        server.reset()
        tk.apply_delta(live, f"{server.url}/d")
        assert server.sent < 1.2 * len(delta)
    assert_same(live, new)


def model_of(torch):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50), nn.Conv2d(4, 4, 3), nn.LSTM(4, 4))
    model[1].weight = model[0].weight
    return model.bfloat16().to(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", ["cpu", "as a device", pytest.param("cuda", marks=gpu_only)])
def test_a_module_keeps_its_parameters_and_its_ties(torch, device, tiny_chunks, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    trained, live = model_of(torch), model_of(torch).to("cuda" if device == "cuda" else "cpu")
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter += (torch.rand(parameter.shape) < 0.1) * 0.01
    delta, places = delta_of(trained, model_of(torch)), [p.data_ptr() for p in live.parameters()]
    if device == "as a device":
        monkeypatch.setattr("tensorkeep._core.frameworks.torch.is_on_host", lambda value: False)
    version = live[0].weight._version
    tk.apply_delta(torch.nn.ModuleDict({"_orig_mod": live}), delta)
    assert [p.data_ptr() for p in live.parameters()] == places and live[1].weight is live[0].weight
    assert live[0].weight._version > version
    assert_same({k: torch_to_numpy(v) for k, v in live.state_dict().items()}, trained.state_dict())


def test_a_state_dict_of_copies_is_refused(torch):
    def copying(module, state, prefix, metadata):
        state["weight"] = state["weight"].clone()

    model = torch.nn.Linear(2, 2)
    model.register_state_dict_post_hook(copying)
    with pytest.raises(TypeError, match="'weight' as a copy"):
        tk.apply_delta(model, delta_of(model.state_dict(), {}))


def test_the_example_follows_through_a_store_and_gets_past_a_lost_delta(
    torch, transformers, fsspec
):
    example, place = runpy.run_path(str(EXAMPLE)), "memory://weight-sync"
    trained, served = torch.nn.Linear(40, 40), torch.nn.Linear(40, 40).bfloat16()
    assert example["catch_up"](served, place, None) is None
    weights = step = None
    for number in range(6):
        trained.weight.data[number] += 1
        weights = example["publish"](trained, place, number, weights, 4)
        if number == 3:
            fsspec.filesystem("memory").rm(f"{place}/delta-3.safetensors")
        step = example["catch_up"](served, place, step)
        assert step == (2 if number == 3 else number)
    assert tk.diff(served.state_dict(), weights).equal


@posix_only
@pytest.mark.slow
def test_a_server_joins_late_and_follows_real_steps(published, transformers, fsspec, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    published(example["MODEL"])
    place, publish, servers = str(tmp_path / "weights"), example["publish"], []
    code = (
        "import runpy, sys, tensorkeep as tk; model = runpy.run_path(sys.argv[1])['serve']"
        "(sys.argv[2], 4); tk.save(model.state_dict(), sys.argv[3])"
    )

    def publish_and_wait(model, place, step, *arguments):
        weights = publish(model, place, step, *arguments)
        if step == 3:
            command = [sys.executable, "-c", code, EXAMPLE, place, tmp_path / "served"]
            servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            assert servers[0].stdout.readline() == "Serving step 3\n"
            Path(place, "full-2.safetensors").unlink()
        return weights

    example["train"].__globals__["publish"] = publish_and_wait
    try:
        weights = example["train"](place, 4, 2)
        assert servers[0].communicate(timeout=120)[0] == "Serving step 4\n"
    finally:
        for server in servers:
            server.kill()
    assert (tmp_path / "served").read_bytes() == tk.dumps(weights)
    assert not tk.diff(Path(place, "full-0.safetensors"), weights).equal
    sizes = [file.stat().st_size for file in Path(place).glob("delta-*")]
    print(sizes)
    assert len(sizes) == 4 and max(sizes) < (tmp_path / "served").stat().st_size / 50
    for file in [tmp_path / "served", *Path(place).iterdir()]:
        file.unlink()
