import collections
import copy
import dataclasses
import io
import pathlib
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import DTYPES, W, assert_same, header_of, linux_only, peak_mib, posix_only

import tensorkeep as tk

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def tied_model(torch, seed):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def training_state(torch, seed, steps):
    model = tied_model(torch, seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "step": 0,
        "losses": [],
    }
    return train(torch, state, steps)


def train(torch, state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        loss = state["model"](torch.arange(5)).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1
        state["losses"].append(loss.item())
    return state


def state_dicts(state):
    return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}


@pytest.mark.parametrize("writer", ["save_tree", "torch.save"])
@pytest.mark.parametrize("reader", ["load_into", "restore"])
def test_training_goes_on_as_if_it_had_not_stopped(torch, path, writer, reader):
    first = training_state(torch, 0, 2)
    tk.save_tree(first, path) if writer == "save_tree" else torch.save(state_dicts(first), path)
    second = training_state(torch, 1, 0)
    if reader == "load_into":
        weight = second["model"][0].weight
        assert "optimizer.state.0.exp_avg" in tk.load_into(second, path).loaded
        assert second["model"][2].weight is weight
    else:
        template, (second, _) = second, tk.restore(second, path)
        assert not template["optimizer"].state and template["step"] == 0
    assert type(second["scheduler"].milestones) is collections.Counter
    assert train(torch, second, 3)["losses"] == train(torch, first, 3)["losses"]
    assert second["step"] == 5


def test_a_fresh_optimizers_state_dict_gets_the_saved_state(torch, path):
    saved = training_state(torch, 0, 2)["optimizer"].state_dict()
    tk.save_tree({"optimizer": saved}, path)
    template = {"optimizer": training_state(torch, 0, 0)["optimizer"].state_dict()}
    restored = tk.restore(template, path)[0]["optimizer"]["state"]
    assert torch.equal(restored[0]["exp_avg_sq"], saved["state"][0]["exp_avg_sq"])


@pytest.mark.parametrize("fault", ["shape", "missing", "unused", "tie", "groups", "moment", "step"])
def test_nothing_changes_unless_everything_fits(torch, path, fault):
    saved = copy.deepcopy(state_dicts(training_state(torch, 0, 2)))
    model, optimizer = saved["model"], saved["optimizer"]
    {
        "shape": lambda: model.update({"2.bias": torch.ones(6)}),
        "missing": lambda: model.pop("2.bias"),
        "unused": lambda: model.update(extra=torch.ones(1)),
        "tie": lambda: model.update({"2.weight": -model["0.weight"]}),
        "groups": lambda: optimizer["param_groups"][0]["params"].pop(),
        "moment": lambda: optimizer["state"][1].update(exp_avg=torch.ones(1)),
        "step": lambda: saved.pop("step"),
    }[fault]()
    torch.save(saved, path)
    target = training_state(torch, 1, 0)
    tk.save_tree(target, before := io.BytesIO())
    with pytest.raises(tk.RestoreError) as caught:
        tk.load_into(target, path)
    tk.save_tree(target, after := io.BytesIO())
    assert after.getvalue() == before.getvalue()
    report = tk.load_into(target, path, strict=False)
    assert report == caught.value.report
    assert len([*report.missing, *report.unused, *report.mismatched]) == 1
    assert bool(target["optimizer"].state) == (fault not in ("groups", "moment"))
    assert torch.equal(target["model"][1].weight, model["1.weight"])


def test_either_name_of_a_tie_loads_it(torch):
    state = tied_model(torch, 0).state_dict()
    equal_copies = {name: value.clone() for name, value in state.items()}
    for source in [
        equal_copies,
        *[{k: v for k, v in state.items() if k != n} for n in ("0.weight", "2.weight")],
    ]:
        model = tied_model(torch, 1)
        assert sorted(tk.load_into(model, source).loaded) == sorted(state)
        assert torch.equal(model[2].weight, state["0.weight"])


def test_meta_parameters_keep_their_identity_and_ties(torch, path):
    saved = tied_model(torch, 0)
    tk.save_tree({"model": saved, "step": 3}, path)
    with torch.device("meta"):
        model = tied_model(torch, 1).to(torch.bfloat16)
    weight = model[0].weight
    weight.note, model[2].bias.requires_grad = "kept", False
    with pytest.raises(tk.RestoreError, match="root="):
        tk.load_into(model, path)
    tk.load_into(model, path, root="model", device="cpu")
    assert model[0].weight is weight is model[2].weight and type(weight) is torch.nn.Parameter
    assert (weight.note, weight.requires_grad, model[2].bias.requires_grad) == ("kept", True, False)
    assert_same(tk.load(model.state_dict()), saved.to(torch.bfloat16).state_dict())


def test_what_a_hook_or_extra_state_stands_for_goes_through_the_module(torch, path):
    class Doubled(torch.nn.Module):
        def __init__(self, value):
            super().__init__()
            self.w, self.note = torch.nn.Parameter(torch.full([2], value)), {"n": int(value)}
            self._register_state_dict_hook(lambda _, state, *rest: state.update(w=state["w"] * 2))
            self._register_load_state_dict_pre_hook(lambda s, *rest: s.update(w=s["w"] / 2))

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    tk.save_tree(Doubled(3.0), path)
    tk.load_into(model := Doubled(0.0), path)
    assert (model.w.tolist(), model.note) == ([3, 3], {"n": 3})


def test_tensors_of_any_strides_are_filled_where_they_lie(torch):
    value = np.arange(3_000_000, dtype="f4").reshape(10, 3, 200, 500)
    target = {
        "last": torch.zeros(value.shape).to(memory_format=torch.channels_last),
        "stepped": torch.zeros(10, 3, 200, 1000)[..., ::2],
        "fortran": np.zeros(value.shape, ">f8", order="F"),
    }
    before = dict(target)
    tk.load_into(target, dict.fromkeys(target, value))
    assert all(target[n] is before[n] and (np.asarray(target[n]) == value).all() for n in target)
    with pytest.raises(ValueError, match="'w' is expanded"):
        tk.load_into({"w": torch.zeros(3).expand(2, 3)}, {"w": W})


def test_autograd_notices_a_filled_tensor(torch):
    weight = torch.ones(2, 3, requires_grad=True)
    loss = (weight * weight).sum()
    tk.load_into({"w": weight}, {"w": W})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_plain_values_are_replaced_in_whatever_can_change(path):
    Box = dataclasses.make_dataclass("Box", ["n", "pair"])
    tk.save_tree({"box": Box(1, (2, W)), "list": [W, "b"]}, path)
    box, array = Box(0, (0, W * 0)), W * 0
    target = {"box": box, "list": [array, ""]}
    tk.load_into(target, path)
    assert target["box"] is box and (box.n, box.pair[0], target["list"][1]) == (1, 2, "b")
    assert_same(array, W)
    with pytest.raises(TypeError, match="tuple cannot be changed"):
        tk.load_into((0, fresh := W * 0), path, root="box.pair")
    assert not fresh.any()


def test_restore_ties_only_what_the_template_ties(torch):
    source, one = tk.dumps({"m": W, "v": W}), W * 0
    for make in (np.array, torch.tensor):
        apart, _ = tk.restore({"m": make(one), "v": make(one)}, source)
        apart["m"] += 1
        assert apart["v"].tolist() == W.tolist()
        tied, _ = tk.restore(dict.fromkeys("mv", make(one)), source)
        assert tied["m"] is tied["v"]


def test_bytes_paths_and_dtypes_are_leaves_of_version_2(path):
    tree = {"b": b"\0\xff", "p": pathlib.Path("runs/a"), "d": DTYPES["BF16"], "t": np.float16}
    tk.save_tree(tree, path)
    assert '"version":2' in header_of(path.read_bytes())["__metadata__"]["tensorkeep.tree"]
    assert tk.load_tree(path) == tree | {"t": np.dtype("f2")}
    template = {"b": b"", "p": pathlib.PurePosixPath(), "d": np.dtype("f4"), "t": np.float16}
    assert tk.restore(template, path)[0] == tree | {"p": pathlib.PurePosixPath("runs/a")}
    tk.save_tree({"n": 1}, path)
    assert '"version":1' in header_of(path.read_bytes())["__metadata__"]["tensorkeep.tree"]


def test_a_dtype_of_torchs_needs_no_torch_to_load(torch, path):
    tk.save_tree({"d": torch.bfloat16}, path)
    assert tk.load_tree(path) == {"d": "torch.bfloat16"}
    assert tk.load_tree(path, framework="torch") == {"d": torch.bfloat16}
    assert tk.restore({"d": torch.float32}, path)[0] == {"d": torch.bfloat16}


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 8}])
def test_root_picks_a_part_of_a_saved_tree(dest, options):
    tk.save_tree({"a": W, "b": {"c": [W, -W], "n": 1}}, dest, **options)
    assert_same(tk.load(dest, root="b"), {"c.0": W, "c.1": -W})
    assert repr(tk.load_tree(tk.dumps(tk.open(dest, root=("b", "c"))))) == repr([W, -W])
    assert tk.load_tree(dest, root="b.n") == 1
    with pytest.raises(KeyError, match="'a', 'b'"):
        tk.open(dest, root="x")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    ],
    ids=["llama", "bert"],
)
def test_a_published_model_filled_from_meta_gives_the_same_logits(
    torch, transformers, accelerate, published, name, kind
):
    folder, kind = published(name), getattr(transformers, kind)
    config = transformers.AutoConfig.from_pretrained(folder)
    source = tk.open(folder).select(
        exclude="position_ids", strict=False
    )  # which old releases saved
    with accelerate.init_empty_weights():
        model = kind.from_config(config)
    model.tie_weights()
    tk.load_into(model, source)
    tokens = torch.tensor([[101, 7592, 2088, 102]])
    expected = kind.from_pretrained(folder)(tokens).logits
    assert torch.equal(model.eval()(tokens).logits, expected)
    with torch.device("meta"):
        model = kind.from_config(config)
    with pytest.raises(tk.RestoreError, match="init_empty_weights"):
        tk.load_into(model, source)


@linux_only
def test_filling_a_module_holds_little_besides_it(torch, path):
    make = (
        "import torch; model = torch.nn.Sequential(*[torch.nn.Linear(4096, 8192) for _ in 'ab'])\n"
    )
    peak_mib(make + "tk.save(model.bfloat16().state_dict(), sys.argv[1])", path)
    base = peak_mib(make)
    assert peak_mib(make + "tk.load_into(model, sys.argv[1])", path) - base < 64
    path.unlink()


def killed_and_resumed(code, tmp_path):
    """The file of a run that was killed after step 25, and that of one that was not."""

    head = """
        import os, random, signal, sys, time, numpy, tensorkeep
        path, stop = sys.argv[1], int(sys.argv[2])
        random.seed(0), numpy.random.seed(0)

        def die(step):
            if step == stop:
                signal.alarm(120)
                while tensorkeep.CheckpointManager(path).latest != step // 10 * 10:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
    """

    def run(name, stop):
        program = textwrap.dedent(head) + textwrap.dedent(code)
        command = [sys.executable, "-c", program, tmp_path / name, str(stop)]
        return subprocess.run(command, check=False).returncode

    assert run("broken", 25) == -signal.SIGKILL
    assert tk.CheckpointManager(tmp_path / "broken").latest == 20
    assert run("broken", 15) == run("whole", -1) == 0  # so it did not start again
    return [
        (tmp_path / n / "step-00000040/model.safetensors").read_bytes() for n in ("broken", "whole")
    ]


@posix_only
def test_the_torch_example_resumes_bit_for_bit(torch, tmp_path):
    code = f"import runpy; runpy.run_path({str(EXAMPLES / 'resume.py')!r})['train'](path, 40, die)"
    broken, whole = killed_and_resumed(code, tmp_path)
    assert broken == whole


@posix_only
def test_a_flax_run_resumes_bit_for_bit(flax, tmp_path):
    code = """
        import flax.linen as nn, jax, optax, tensorkeep as tk
        from flax.training.train_state import TrainState
        model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(1)])
        params = model.init(jax.random.key(0), jax.numpy.ones((1, 4)))
        tx = optax.adamw(optax.cosine_decay_schedule(0.01, 40))
        train = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        state = {"train": train, "key": jax.random.key(1), "step": 0}
        manager = tk.CheckpointManager(path)
        manager.load_into(state)

        @jax.jit
        def advance(train, key):
            key, own = jax.random.split(key)
            x = jax.random.normal(own, (16, 4))
            loss = lambda p: ((train.apply_fn(p, x) - x.sum(1, keepdims=True)) ** 2).mean()
            return train.apply_gradients(grads=jax.grad(loss)(train.params)), key

        while state["step"] < 40:
            state["train"], state["key"] = advance(state["train"], state["key"])
            state["step"] += 1
            if state["step"] % 10 == 0:
                manager.save(state["step"], state)
            die(state["step"])
    """
    broken, whole = killed_and_resumed(code, tmp_path)
    assert broken == whole


def test_nnx_state_and_modules_are_taken_as_they_are(flax, jax, path):
    from flax import nnx

    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model = build(0)
    tk.save_tree(nnx.state(model), path)
    assert "layers.0.kernel" in tk.open(path)
    expected, updated, filled = model(W), build(1), build(2)
    nnx.update(updated, tk.restore(nnx.state(updated), path)[0])
    tk.load_into(nnx.state(filled), path)
    assert (updated(W) == expected).all() and (filled(W) == expected).all()
    tk.save_tree(build(0), path)
    assert "layers.0.kernel" in tk.load_into(filled, path).loaded
    assert (tk.restore(build(3), path)[0](W) == expected).all()
    assert (filled(W) == expected).all()


def test_a_typed_key_keeps_its_generator(jax, path):
    keys = jax.random.split(jax.random.key(7, impl="rbg"), 3)
    tk.save_tree({"keys": keys}, path)
    assert (tk.load_tree(path, framework="jax")["keys"] == keys).all()
    assert_same(tk.load_tree(path)["keys"], np.asarray(jax.random.key_data(keys)))
    assert (tk.restore({"keys": jax.eval_shape(lambda: keys)}, path)[0]["keys"] == keys).all()
    with pytest.raises(tk.RestoreError, match=r"'rbg'.*'unsafe_rbg'"):
        tk.restore({"keys": jax.random.split(jax.random.key(0, impl="unsafe_rbg"), 3)}, path)


def test_a_source_made_of_the_targets_own_arrays_is_read_before_they_change():
    flat = np.arange(12, dtype="f4")
    target = {"a": flat[:4], "b": flat[4:8], "c": flat[8:]}
    tk.load_into(target, {"a": flat[4:8], "b": flat[3::-1], "c": flat[2:6]})
    assert flat.tolist() == [4, 5, 6, 7, 3, 2, 1, 0, 2, 3, 4, 5]


def test_an_overlap_within_one_element_counts():
    data = np.arange(8, dtype="u1")
    target = {"a": data[:4].view("u4"), "b": data[4:6]}
    tk.load_into(target, {"a": np.zeros(1, "u4"), "b": data[2:4]})
    assert data.tolist() == [0, 0, 0, 0, 2, 3, 6, 7]


def test_views_of_a_writable_map_can_be_swapped(path):
    tk.save({"a": W, "b": W + 1}, path)
    checkpoint = tk.open(path, mode="writable")
    target = tk.load(checkpoint)
    tk.load_into(target, checkpoint.rename({"a": "b", "b": "a"}.get))
    assert_same(target, {"a": W + 1, "b": W})


def test_a_module_takes_its_own_weight_transposed(torch):
    module = torch.nn.Linear(1500, 1500)  # more than one job
    before = module.weight.detach().clone()
    tk.load_into(module, tk.open(module.state_dict()).transpose("weight"))
    assert torch.equal(module.weight, before.T)


def test_a_source_beside_the_target_is_not_copied(monkeypatch):
    flat = np.arange(8, dtype="f4")
    monkeypatch.setattr(
        "tensorkeep._core.tensor.loading.copies_of", lambda _: pytest.fail("a copy")
    )
    tk.load_into({"a": flat[2:4], "b": flat[6:]}, {"a": flat[:2], "b": flat[4:6]})
    assert flat.tolist() == [0, 1, 0, 1, 4, 5, 4, 5]
