"""`load_into` ends as `load_state_dict` does, and optimizer state finds its own parameter."""

import copy
import io

import pytest

import tensorkeep as tk


def saved(tree):
    tk.save_tree(tree, file := io.BytesIO())
    return file.getvalue()


def assert_equal_states(torch, ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0, equal_nan=True)


def makers(torch):
    """A function for every module of torch.nn that has state, and for some wrappers."""
    nn, found = torch.nn, {}
    tries = [(4,), (4, 4), (4, 4, 3), (8, 2), (2, 4)]
    special = {
        "AdaptiveLogSoftmaxWithLoss": lambda: nn.AdaptiveLogSoftmaxWithLoss(16, 9, [3, 6]),
        "Transformer": lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True),
        "TransformerEncoder": lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2
        ),
        "TransformerDecoder": lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 2),
        "ParameterList": lambda: nn.ParameterList([torch.randn(2), torch.empty(0, 3)]),
        "ParameterDict": lambda: nn.ParameterDict({"a": torch.randn(())}),
        "NLLLoss": lambda: nn.NLLLoss(torch.rand(3)),
        "InstanceNorm1d": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        "LSTM": lambda: nn.LSTM(4, 4, 2, bidirectional=True, proj_size=2),
        "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)),
        "old spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        "old weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        "averaged": lambda: torch.optim.swa_utils.AveragedModel(nn.BatchNorm1d(4)),
    }
    for name, kind in vars(nn).items():
        if isinstance(kind, type) and issubclass(kind, nn.Module) and "Lazy" not in name:
            for arguments in tries:
                try:
                    if kind(*arguments).state_dict():
                        found[name] = lambda kind=kind, arguments=arguments: kind(*arguments)
                    break
                except Exception:
                    continue
    return found | special


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("writer", ["save_tree", "save", "torch.save"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_module_of_torch_nn_loads_as_torch_loads_it(torch, path, writer, device):
    every = makers(torch)
    assert len(every) > 40
    for name, make in every.items():
        print(name)
        source, theirs = make(), make()
        for value in source.state_dict().values():
            value.copy_(torch.randint(1, 9, value.shape))
        {"save_tree": tk.save_tree, "save": tk.save, "torch.save": torch.save}[writer](
            source if writer == "save_tree" else source.state_dict(), path
        )
        ours = make().to(device)
        theirs.load_state_dict(source.state_dict())
        tk.load_into(ours, path)
        assert_equal_states(torch, ours.state_dict(), theirs.state_dict())
        if isinstance(ours, torch.nn.RNNBase):
            assert ours(x := torch.ones(2, 4))[0].equal(theirs(x)[0])


def test_lazy_modules_take_their_shapes(torch):
    nn = torch.nn

    def make():
        return nn.Sequential(nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    (source := make())(x := torch.randn(4, 5, 6))
    tk.load_into(ours := make(), saved(source))
    assert ours.eval()(x).equal(source.eval()(x))


def test_a_buffer_that_starts_empty_grows_where_its_module_says_so(torch):
    kind = torch.ao.quantization.PerChannelMinMaxObserver
    (source := kind())(torch.randn(3, 4))
    tk.load_into(ours := kind(), saved(source))
    assert ours.min_val.shape == (3,) and ours.min_val.equal(source.min_val)


def migrating(torch):
    class New(torch.nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(2))
            self.other = torch.nn.Linear(2, 2)

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2 and f"{prefix}log_gain" in state:
                state[f"{prefix}gain"] = state.pop(f"{prefix}log_gain").exp()
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    return torch.nn.Sequential(torch.nn.Linear(2, 2), New())


def test_a_module_migrates_an_old_name_and_a_refusal_changes_nothing(torch):
    old = migrating(torch).state_dict()
    old["1.log_gain"], old._metadata["1"] = old.pop("1.gain") + 1, {"version": 1}
    ours, theirs = migrating(torch), migrating(torch)
    before = copy.deepcopy(ours.state_dict())
    (bad := copy.deepcopy(old))["1.stray"] = torch.ones(1)
    with pytest.raises(tk.RestoreError, match="stray"):
        tk.load_into(ours, saved(bad))
    assert_equal_states(torch, ours.state_dict(), before)
    assert not tk.load_into(ours, saved(old)).unused
    theirs.load_state_dict(old)
    assert_equal_states(torch, ours.state_dict(), theirs.state_dict())


def test_hooks_overrides_and_extra_state_are_honoured(torch):
    class Net(torch.nn.Linear):
        notes = None

        def __init__(self):
            super().__init__(2, 2)
            self.calls = []
            self.register_load_state_dict_pre_hook(lambda _, state, *__: state["bias"].mul_(2))
            self.register_load_state_dict_post_hook(lambda own, _: own.calls.append("after"))

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes = state

    source, ours = Net(), Net()
    source.notes = {"seen": [1, 2], "mean": torch.ones(3)}
    tk.load_into({"net": ours}, saved({"net": source}))
    assert ours.bias.equal(source.bias * 2) and ours.weight.equal(source.weight)
    assert ours.calls == ["after"] and ours.notes["seen"] == [1, 2]
    assert ours.notes["mean"].equal(torch.ones(3))


@pytest.mark.parametrize("wrappers", [("module",), ("_orig_mod",), ("_orig_mod", "module")])
@pytest.mark.parametrize("side", ["saved", "live"])
def test_the_names_of_ddp_and_compile_match_in_both_directions(torch, wrappers, side):
    def state(is_wrapped, steps):
        model = inner = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        for name in wrappers if is_wrapped else ():
            outer = torch.nn.Module()
            outer.add_module(name, model)
            model = outer
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            inner(torch.randn(4, 2)).pow(3).sum().backward()
            optimizer.step()
        return inner, {"model": model, "optimizer": optimizer}

    (source, old), (ours, new) = state(side == "saved", 2), state(side == "live", 0)
    tk.load_into(new, saved(old))
    assert_equal_states(torch, ours.state_dict(), source.state_dict())
    assert_equal_states(torch, *[own["optimizer"].state_dict()["state"] for own in (old, new)])


def test_a_tie_that_init_empty_weights_undid_is_reported(torch, accelerate):
    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight
        return model

    with accelerate.init_empty_weights():
        empty = make()
    assert empty[0].weight is not empty[1].weight
    with pytest.raises(tk.RestoreError, match=r"tie_weights.*to_empty"):
        tk.load_into(empty, saved(make()))
    tk.load_into(empty.to_empty(device="cpu"), saved(make()))
    assert empty[0].weight.equal(empty[1].weight)


def trained(torch, names, kind="Adam", steps=1, order=None, **options):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in names})
    optimizer = getattr(torch.optim, kind)([model[n].weight for n in order or names], **options)
    for _ in range(steps):
        for name, layer in model.items():
            layer.weight.grad = torch.full((2, 2), float(ord(name)))
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def moments(state):
    own = state["optimizer"].state
    layers = state["model"].items()
    return {name: own[f.weight]["exp_avg"].tolist() for name, f in layers if own.get(f.weight)}


def test_optimizer_state_follows_its_parameters_name(torch):
    old, new = trained(torch, "abc"), trained(torch, "cab", steps=0, order="bca")
    tk.load_into(new, saved(old))
    assert moments(new) == moments(old) and len(moments(new)) == 3


def test_with_one_added_layer_the_others_keep_their_state(torch):
    old, new = trained(torch, "ac"), trained(torch, "abc", steps=0)
    with pytest.raises(tk.RestoreError):
        tk.load_into(new, saved(old))
    assert not moments(new)
    assert tk.load_into(new, saved(old), strict=False).missing
    assert moments(new) == moments(old)


def test_numbered_state_in_another_order_is_a_mismatch(torch, path):
    torch.save({name: own.state_dict() for name, own in trained(torch, "ab").items()}, path)
    with pytest.raises(tk.RestoreError, match="another order"):
        tk.load_into(trained(torch, "ba", steps=0), path)


KINDS = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "NAdam", "Rprop", "ASGD"]


@pytest.mark.parametrize("writer", ["save_tree", "torch.save"])
def test_state_goes_only_into_its_own_kind_of_optimizer(torch, path, writer):
    for kind in KINDS:
        old = trained(torch, "ab", kind, 2)
        if writer == "save_tree":
            tk.save_tree(old, path)
        else:
            torch.save({name: own.state_dict() for name, own in old.items()}, path)
        for other in KINDS:
            new = trained(torch, "ab", other, 0)
            if other != kind:
                with pytest.raises(tk.RestoreError, match="optimizer"):
                    tk.load_into(new, path)
                continue
            tk.load_into(new, path)
            ours, theirs = (own["optimizer"].state_dict() for own in (new, old))
            assert ours["param_groups"] == theirs["param_groups"]
            assert_equal_states(torch, ours["state"], theirs["state"])


def test_state_keeps_its_dtype_unless_the_caller_has_changed_the_parameters(torch):
    old, new = trained(torch, "a"), trained(torch, "a", steps=0)
    old["optimizer"].state[old["model"]["a"].weight]["exp_avg"].fill_(1.001)
    new["model"].bfloat16()
    tk.load_into(new, saved(old))
    assert moments(new) == {"a": [[1, 1], [1, 1]]}
    state = new["optimizer"].state[new["model"]["a"].weight]
    more = {"master": torch.full((2, 2), 1.001), "counts": [torch.tensor([257])], "mode": "fast"}
    state.update(more)
    again = trained(torch, "a", steps=0)
    again["model"].bfloat16()
    tk.load_into(again, saved(new))
    assert repr(again["optimizer"].state[again["model"]["a"].weight]) == repr(state)


def test_a_worker_thread_enters_the_device_before_its_stream(torch, monkeypatch):
    """Without a GPU, this checks only the order that keeps a context off cuda:0."""
    from contextlib import contextmanager
    from types import SimpleNamespace

    from tensorkeep._core.frameworks.torch import _on

    events = []

    @contextmanager
    def entered(what):
        events.append(what)
        yield
        events.append("left")

    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    with _on(stream := SimpleNamespace(device="cuda:1")):
        assert events == ["cuda:1", stream]


@pytest.mark.gpu
def test_a_process_on_the_second_gpu_makes_no_context_on_the_first(torch, path):
    from support import run_python

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    code = """
        import sys, torch, tensorkeep as tk
        torch.cuda.set_device(1)
        state = {"w": torch.ones(1 << 24, device="cuda:1"), "rng": tk.RandomState()}
        tk.save_tree(state, sys.argv[1])
        tk.load_into(state, sys.argv[1])
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(code, path).split() == ["False"]
