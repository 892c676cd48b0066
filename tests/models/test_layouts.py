"""Converted weights run in the real frameworks, and must give torch's outputs."""

import pickle

import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk
from tensorkeep._models.layouts import kinds_of, layout

KINDS = [
    "linear",
    "embedding",
    "conv1",
    "conv2",
    "conv3",
    "conv_transpose1",
    "conv_transpose2",
    "layer_norm",
    "batch_norm",
]
SHAPES = {"square": (4, 4, (3, 3, 3)), "oblong": (3, 5, (2, 3, 4))}


def torch_case(torch, kind, shape):
    """A module with random state, an input, and its output. Both have their channels last."""
    nn, (a, b, window) = torch.nn, SHAPES[shape]
    torch.manual_seed(0)
    x = torch.randn(2, a)
    if kind.startswith("conv"):
        rank = int(kind[-1])
        make = getattr(nn, f"Conv{'Transpose' if 'transpose' in kind else ''}{rank}d")
        module, x = make(a, b, window[:rank]), torch.randn(2, a, *[6] * rank)
    elif kind == "embedding":
        module, x = nn.Embedding(a, b), torch.tensor([0, 2])
    else:
        module = {
            "linear": nn.Linear(a, b),
            "layer_norm": nn.LayerNorm(a),
            "batch_norm": nn.BatchNorm1d(a),
        }[kind]
    model = nn.Sequential(module).eval()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    y = model(x).detach()
    return model, *[(t.movedim(1, -1) if kind.startswith("conv") else t).numpy() for t in (x, y)]


def converted(model, target):
    checkpoint = tk.open(tk.dumps(model.state_dict())).adapt(
        layout("pytorch", target, kinds_of(model))
    )
    return {
        name.removeprefix("0."): array for name, array in tk.loads(tk.dumps(checkpoint)).items()
    }


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_flax_gives_torchs_outputs(torch, flax, kind, shape):
    model, x, expected = torch_case(torch, kind, shape)
    a, b, window = SHAPES[shape]
    if kind.startswith("conv"):
        module = (flax.ConvTranspose if "transpose" in kind else flax.Conv)(
            b, window[: int(kind[-1])], padding="VALID"
        )
    else:
        module = {
            "linear": flax.Dense(b),
            "embedding": flax.Embed(a, b),
            "layer_norm": flax.LayerNorm(1e-5),
            "batch_norm": flax.BatchNorm(True),
        }[kind]
    params = converted(model, "flax")
    stats = {name: params.pop(name) for name in ("mean", "var") if name in params}
    np.testing.assert_allclose(
        module.apply({"params": params, "batch_stats": stats}, x), expected, atol=1e-4
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_keras_gives_torchs_outputs(torch, keras, kind, shape):
    model, x, expected = torch_case(torch, kind, shape)
    layers, (a, b, window) = keras.layers, SHAPES[shape]
    if kind.startswith("conv"):
        layer = getattr(layers, f"Conv{kind[-1]}D{'Transpose' if 'transpose' in kind else ''}")(
            b, window[: int(kind[-1])]
        )
    else:
        layer = {
            "linear": layers.Dense(b),
            "embedding": layers.Embedding(a, b),
            "layer_norm": layers.LayerNormalization(epsilon=1e-5),
            "batch_norm": layers.BatchNormalization(epsilon=1e-5),
        }[kind]
    layer(x)
    arrays = converted(model, "keras")
    layer.set_weights([arrays.pop(weight.name) for weight in layer.weights])
    assert not arrays
    np.testing.assert_allclose(layer(x), expected, atol=1e-4)


def test_resnet18_in_flax_gives_torchs_logits(torch, flax, published, reference_torch):
    folder = published("timm/resnet18.a1_in1k")
    state, functional = reference_torch.load_file(folder / "model.safetensors"), torch.nn.functional
    adapter = layout("pytorch", "flax", {r"conv\d$|downsample\.0$": "conv", "^fc$": "linear"})
    tree = tk.load(tk.open(folder).adapt(adapter))

    def resnet(x, conv, norm, relu, pool, head):
        x = pool(relu(norm("bn1", conv("conv1", x, 2))))
        for block in [f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)]:
            shrinks = f"{block}.downsample.0.weight" in state
            y = relu(norm(f"{block}.bn1", conv(f"{block}.conv1", x, 1 + shrinks)))
            y = norm(f"{block}.bn2", conv(f"{block}.conv2", y, 1))
            x = relu(
                y
                + (
                    norm(f"{block}.downsample.1", conv(f"{block}.downsample.0", x, 2))
                    if shrinks
                    else x
                )
            )
        return np.asarray(head(x))

    def take(module, *leaves):
        return {leaf: tree.pop(f"{module}.{leaf}") for leaf in leaves}

    def flax_conv(name, x, stride):
        out, _, size, _ = state[f"{name}.weight"].shape
        return flax.Conv(out, (size, size), stride, size // 2, use_bias=False).apply(
            {"params": take(name, "kernel")}, x
        )

    image = torch.randn(1, 3, 96, 64, generator=torch.manual_seed(0))
    expected = resnet(
        image,
        lambda n, x, stride: functional.conv2d(
            x, state[f"{n}.weight"], None, stride, state[f"{n}.weight"].shape[-1] // 2
        ),
        lambda n, x: functional.batch_norm(
            x, *[state[f"{n}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")]
        ),
        functional.relu,
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda x: functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]),
    )
    actual = resnet(
        image.movedim(1, -1).numpy(),
        flax_conv,
        lambda n, x: flax.BatchNorm(True).apply(
            {"params": take(n, "scale", "bias"), "batch_stats": take(n, "mean", "var")}, x
        ),
        flax.relu,
        lambda x: flax.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2),
        lambda x: flax.Dense(1000).apply({"params": take("fc", "kernel", "bias")}, x.mean((1, 2))),
    )
    assert not tree and expected.std() > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


KERNEL = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)
STATE = {
    "fc.weight": W,
    "fc.bias": W[0],
    "emb.weight": W,
    "up.weight": KERNEL,
    "c.weight": -KERNEL,
    "raw.weight": W + 1,
}
STATE |= {
    f"bn.{leaf}": W[0] + i
    for i, leaf in enumerate(["weight", "bias", "running_mean", "running_var"])
}
RULES = {"fc": "linear", "emb": "embedding", "up": "conv_transpose", "^c$": "conv", "raw": "keep"}


@pytest.mark.parametrize("first", ["flax", "keras", "burn"])
@pytest.mark.parametrize("second", ["flax", "keras", "burn"])
def test_every_route_leads_to_the_same_weights_and_back(first, second):
    start = tk.open(STATE | {"bn.num_batches_tracked": np.array(1)})
    there = start.adapt(
        layout("pytorch", first, RULES), pickle.loads(pickle.dumps(layout(first, second, RULES)))
    )
    assert_same(there, start.adapt(layout("pytorch", second, RULES)))
    assert_same(there.adapt(layout(second, "pytorch", RULES)), STATE)


def test_burn_transposes_linear_weights_and_renames_norms():
    burn = tk.open(STATE).adapt(layout("pytorch", "burn", RULES))
    renames = {"bn.weight": "bn.gamma", "bn.bias": "bn.beta"}
    assert_same(
        burn, {renames.get(name, name): array for name, array in STATE.items()} | {"fc.weight": W.T}
    )
    assert not burn.aliases.get("emb.weight") and burn.infos["bn.gamma"].source_name == "bn.weight"


def test_every_weight_without_a_kind_is_listed():
    checkpoint = tk.open({"a.weight": W, "attn.in_proj_weight": W, "fc.weight": W, "pos_embed": W})
    with pytest.raises(ValueError, match=r"weights: 'a\.weight', 'attn\.in_proj_weight'\. "):
        checkpoint.adapt(layout("pytorch", "flax", {"fc": "linear"}))
    with pytest.raises(ValueError, match="which a conv weight cannot have"):
        checkpoint.adapt(layout("pytorch", "flax", {"": "conv"}))
    for arguments in [("pytorch", "caffe"), ("pytorch", "flax", {"a": "dense"})]:
        with pytest.raises(ValueError, match="must be one of"):
            layout(*arguments)
