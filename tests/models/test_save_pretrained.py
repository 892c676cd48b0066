"""A model folder's config fits its weights, and its other files come from the right place."""

import errno
import json
import logging
import os
import shutil
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from injection import injected
from servers import Hub, Web, serving
from support import W, assert_same, copy_tree, linux_only, peak_mib

import tensorkeep as tk
from tensorkeep._cli import main

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYERS = {f"model.layers.{i}.w.weight": W + i for i in range(4)}
WEIGHTS = {EMBED: np.ones((10, 3), "f4"), **LAYERS}
CONFIG = {
    "vocab_size": 10,
    "num_hidden_layers": 4,
    "layer_types": ["a", "b", "a", "c"],
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}
LORA = {
    "base_model.model.model.layers.0.w.lora_A.weight": W[:1],
    "base_model.model.model.layers.0.w.lora_B.weight": W[:, :1],
}


def folder_of(name, tensors, files, stem="model"):
    tk.save(tensors, name, stem=stem)
    for file, text in files.items():
        Path(name, file).parent.mkdir(exist_ok=True)
        Path(name, file).write_text(text if isinstance(text, str) else json.dumps(text))
    return name


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"config.json": CONFIG, "README.md": "base", "tokenizer_config.json": "base"}
    folder_of("base", WEIGHTS, files | {"chat_template.jinja": "base", "trainer_state.json": ""})
    return tk.open("base", mode="copy")


def config_in(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


def changes(tensors, base="base", **options):
    """What a save, which must not warn, changes in the config."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tk.save_pretrained(tensors, "out", files_from=base, **options)
    assert tk.diff(tensors, "out").equal
    old, new = config_in(base), config_in()
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


def pruned(source, pattern=r"layers\.1\."):
    return source.select(exclude=pattern).renumber(r"layers\.(\d+)")


def test_what_follows_for_certain_is_set_and_logged(base, caplog):
    assert changes(base) == {}
    assert Path("out/config.json").read_bytes() == Path("base/config.json").read_bytes()
    with caplog.at_level(logging.INFO, "tensorkeep"):
        assert changes(pruned(base)) == {"num_hidden_layers": 3, "layer_types": ["a", "a", "c"]}
    assert "'num_hidden_layers': 3" in caplog.text
    assert changes(pruned(base, "layers.3"), "./base/")["layer_types"] == ["a", "b", "a"]
    swapped = base.rename(lambda name: name.translate(str.maketrans("03", "30")))
    assert changes(swapped) == {"layer_types": ["c", "b", "a", "a"]}
    assert changes(base.cast("bf16")) == {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert changes(WEIGHTS | {EMBED: np.ones((12, 3), "f4")}) == {"vocab_size": 12}
    assert changes(WEIGHTS | {HEAD: -WEIGHTS[EMBED]}) == {"tie_word_embeddings": False}
    assert changes(WEIGHTS | {HEAD: WEIGHTS[EMBED].copy()}) == {}
    assert changes(base, config={"rope.theta": 5}) == {"rope": {"theta": 5}}


def test_a_dtype_that_cannot_be_loaded_is_never_written(base):
    with pytest.warns(tk.TensorkeepWarning, match="does not quantise"):
        assert changes(base.cast("float8_e4m3fn")) == {}


def test_each_stack_of_layers_finds_its_own_key():
    names = [
        f"{part}.layers.{i}.w" for part in ("vision_tower", "language_model") for i in range(3)
    ]
    config = {part: {"num_hidden_layers": 3} for part in ("text_config", "vision_config")}
    source = tk.open(folder_of("two", dict.fromkeys(names, W + 0), {"config.json": config}))
    for part, key in [("vision_tower", "vision_config"), ("language_model", "text_config")]:
        assert changes(pruned(source, f"{part}.layers.0"), "two") == {key: {"num_hidden_layers": 2}}


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda c: c.select(exclude=r"layers\.1"), {}, r"Close the gaps with renumber\(\)"),
        (pruned, {"num_hidden_layers": 4}, "set to 4, and the weights have 3"),
        (lambda c: dict(pruned(c)), {}, None),
        (lambda c: tk.open(tk.save(pruned(c), "earlier").files[0]), {}, None),
        (lambda c: {**c, HEAD: -c[EMBED]}, {"tie_word_embeddings": True}, "other values"),
        (lambda c: {**c, "score.weight": W}, {"id2label": {"0": "x"}}, "has 1 labels"),
    ],
)
def test_a_config_that_contradicts_the_weights_is_refused(base, change, config, message):
    with pytest.raises(ValueError, match=message or "'layer_types' goes by the base's 4"):
        tk.save_pretrained(change(base), "out", files_from="base", config=config)
    assert not os.path.exists("out")
    if message is None:
        assert changes(change(base), config={"layer_types": list("xyz")})["num_hidden_layers"] == 3


def test_an_embedding_and_a_head_must_be_resized_alike():
    folder_of(
        "untied", WEIGHTS | {HEAD: np.zeros((10, 3), "f4")}, {"config.json": {"vocab_size": 10}}
    )
    with pytest.raises(ValueError, match="No vocab_size fits"):
        changes(dict(tk.open("untied")) | {EMBED: np.ones((12, 3), "f4")}, "untied")


def test_what_cannot_be_checked_or_explained_needs_a_config(base):
    wider = base.transpose(r"layers\.2")
    for tensors in (wider, pruned(wider)):
        with pytest.raises(ValueError, match=r"'model\.layers\.[12]\.w\.weight' are new.*config="):
            tk.save_pretrained(tensors, "out", files_from="base")
    assert changes(wider, config={"intermediate_size": 3}) == {"intermediate_size": 3}
    assert changes(wider, config={}) == {}
    Path("base/config.json").write_text(json.dumps(CONFIG | {"sliding_window_pattern": 2}))
    with pytest.raises(ValueError, match="'sliding_window_pattern' may go by the old"):
        changes(pruned(base))
    os.remove("base/model.safetensors")
    with pytest.raises(ValueError, match="no weights to compare with"):
        changes(WEIGHTS)


def test_what_goes_by_layer_numbers_follows_them():
    module = "model.decoder.layers.{}.w".format
    scheme = {"ignore": ["lm_head", module(1), module(3), "model.vision.layers.1.w"]}
    config = {"decoder_layers": 4, "mlp_only_layers": [0, 2], "first_k_dense_replace": 2}
    files = {"config.json": config | {"quantization_config": scheme}}
    files["generation_config.json"] = {"alignment_heads": [[1, 0], [3, 5]]}
    source = tk.open(folder_of("many", {f"{module(i)}.weight": W + i for i in range(4)}, files))
    assert changes(pruned(source), "many") == {
        "decoder_layers": 3,
        "mlp_only_layers": [0, 1],
        "first_k_dense_replace": 1,
        "quantization_config": {"ignore": ["lm_head", module(2), "model.vision.layers.1.w"]},
    }
    assert json.loads(Path("out/generation_config.json").read_text()) == {
        "alignment_heads": [[2, 5]]
    }
    scheme["ignore"] = [r"re:.*layers\.[0-2]\..*"]
    Path("many/config.json").write_text(json.dumps(files["config.json"]))
    with pytest.raises(ValueError, match="goes by the old ones"):
        changes(pruned(source), "many")
    assert changes(pruned(source), "many", config={"quantization_config.ignore": []})


def test_a_step_gets_its_bases_names(base):
    for wrapper in ("module.", "_orig_mod.", "_orig_mod.module."):
        tk.save_pretrained(base.rename(("^", wrapper)), "out", files_from="base")
        assert tk.diff("out", base).equal


def test_a_peft_model_needs_its_adapters_config(base):
    state = {
        f"base_model.model.{k}".replace("0.w.", "0.w.base_layer."): v for k, v in WEIGHTS.items()
    }
    state |= {name.replace(".weight", ".default.weight"): value for name, value in LORA.items()}
    with pytest.raises(ValueError, match="add the folder to files_from"):
        tk.save_pretrained(state, "out", files_from="base")
    os.mkdir("settings")
    Path("settings/adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    tk.save_pretrained(state, "out", files_from=["base", "settings"])
    assert_same(tk.load("out"), WEIGHTS | {"model.layers.0.w.weight": W + 2 * W[:, :1] @ W[:1]})


def test_a_new_head_sets_timms_classes_and_a_detectors_labels():
    weights = {"body.weight": W, "fc.weight": np.ones((10, 3)), "fc.bias": np.ones(10)}
    smaller = weights | {"fc.weight": np.ones((4, 3)), "fc.bias": np.ones(4)}
    folder_of("timm", weights, {"config.json": {"architecture": "resnet18", "num_classes": 10}})
    assert changes(smaller, "timm") == {"num_classes": 4}
    folder_of("detr", weights, {"config.json": {"id2label": dict.fromkeys("012345678", "x")}})
    assert len(changes(smaller, "detr")["id2label"]) == 3


def test_a_scheme_that_we_do_not_know_keeps_its_config():
    parts = {"m.codes": np.ones((8, 2, 1), "i2"), "m.codebooks": np.ones((1, 16, 1, 8), "f2")}
    config = {"quantization_config": {"quant_method": "aqlm"}}
    assert changes(tk.open(folder_of("aqlm", parts, {"config.json": config})), "aqlm") == {}


def test_an_old_models_files_never_outlive_it(base):
    folder_of("out", WEIGHTS, {"config.json": {}, "generation_config.json": "", "vocab.txt": ""})
    folder_of("bare", WEIGHTS, {"config.json": CONFIG})
    with pytest.raises(ValueError, match=r"another model's 'vocab\.txt'"):
        tk.save_pretrained(base, "out", files_from="bare")
    tk.save_pretrained(base, "out", files_from="base")
    assert not {"generation_config.json", "vocab.txt"} & set(os.listdir("out"))


def test_an_alias_that_the_config_does_not_tie_is_written_in_full(base, reference):
    tensors = WEIGHTS | {
        HEAD: WEIGHTS[EMBED],
        "model.layers.3.w.weight": LAYERS["model.layers.0.w.weight"],
    }
    assert tk.save_pretrained(tensors, "out", files_from="base").aliases == {HEAD: EMBED}
    untied = {"tie_word_embeddings": False}
    tk.save_pretrained(tensors, "out", files_from="base", config=untied, max_shard_size="1GB")
    assert_same(reference.load_file("out/model.safetensors"), tensors)
    assert tk.open("out").metadata == {"format": "pt"}


def test_dequantising_takes_the_quantisation_out():
    codes = {"m.weight": W.astype(ml_dtypes.float8_e4m3fn), "m.weight_scale": np.ones((), "f4")}
    config = {"quantization_config": {"quant_method": "fp8"}}
    source = tk.open(folder_of("fp8", codes, {"config.json": config, "quantize_config.json": ""}))
    assert changes(source, "fp8") == {} and os.path.exists("out/quantize_config.json")
    assert changes(source.dequantize(), "fp8") == {"quantization_config": None, "dtype": "bfloat16"}
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    with pytest.raises(ValueError, match=r"config={'quantization_config': None}"):
        changes(dict(source.dequantize()), "fp8")
    assert changes(dict(source.dequantize()), "fp8", config={"quantization_config": None})
    assert main(["convert", "--dequantize", "fp8", "cli", "--copy-files"]) == 0
    assert config_in("cli") == {"dtype": "bfloat16"}


@pytest.fixture
def adapter():
    files = {
        "adapter_config.json": {"r": 1},
        "README.md": "card",
        "tokenizer_config.json": "adapter",
    }
    files["additional_chat_templates/tools.jinja"] = "adapter"
    return folder_of("lora", LORA, files, "adapter_model")


@pytest.mark.parametrize("dest", ["out", "base"])
def test_the_tokenizer_comes_as_one_set_from_the_last_folder_with_one(base, adapter, dest):
    result = tk.save_pretrained(base, dest, files_from=["base", adapter])
    texts = {Path(file).name: Path(file).read_bytes()[:7] for file in result.files[:-1]}
    assert texts.pop("config.json") and not os.path.exists(f"{dest}/chat_template.jinja")
    assert texts == {
        "README.md": b"base",
        "tokenizer_config.json": b"adapter",
        "tools.jinja": b"adapter",
    }
    assert result.nbytes == sum(map(os.path.getsize, result.files))


def test_the_command_takes_a_peft_folders_files_and_not_those_beside_a_lone_lora(adapter, capsys):
    assert main(["convert", "base", "out", "--lora", adapter, "--copy-files"]) == 0
    assert Path("out/tokenizer_config.json").read_text() == "adapter"
    lone = {name.removeprefix("base_model.model."): value for name, value in LORA.items()}
    folder_of("downloads", lone, {"tokenizer_config.json": "other", "notes.txt": ""})
    os.mkdir("file")
    command = "convert base file/m.safetensors --lora downloads --copy-files"
    assert main(command.split()) == 0
    assert Path("file/tokenizer_config.json").read_text() == "base"
    assert "notes.txt" not in os.listdir("file") and "m.safetensors" in os.listdir("file")
    assert main([*command.split()[:2], "file/n.safetensors", "--copy-files"]) == 2
    assert "--force" in capsys.readouterr().err


def test_an_adapter_stays_an_adapter(adapter):
    assert main(["convert", adapter, "out", "--copy-files", "--cast", "bf16"]) == 0
    assert {"adapter_config.json", "adapter_model.safetensors"} <= set(os.listdir("out"))
    assert tk.open("base").adapt(tk.adapters.lora("out")).keys() == WEIGHTS.keys()


def test_a_tied_and_an_untied_model_average_in_one_command():
    tk.save({"embed": W}, "tied")
    tk.save({"embed": W + 2, "head": W + 4}, "untied")
    assert main(["convert", "tied", "untied", "mean", "--average", "--tie", "head", "embed"]) == 0
    assert_same(tk.load("mean"), {"embed": W + 1, "head": W + 2})


def test_the_commands_flags(capsys):
    def convert(flags):
        assert main(["convert", "base", "out", "--copy-files", "--force", *flags.split()]) == 0
        return "".join(capsys.readouterr())

    said = convert(
        r"--exclude layers\.1 --renumber-only layers\.(\d+) --config a.b=[1] --config c=x"
    )
    assert "Set in config.json: num_hidden_layers = 3" in said and "warning" not in said
    assert config_in()["a"] == {"b": [1]} and config_in()["c"] == "x"
    assert main(["convert", "base", "gap", "--copy-files", "--exclude", r"layers\.1"]) == 2
    assert "would not fit" in capsys.readouterr().err and not Path("gap").exists()
    convert(f"--tie {HEAD} {EMBED} --config tie_word_embeddings=False")
    assert HEAD in tk.open("out") and not tk.open("out").aliases


def state_of(folder):
    names = {name for name in os.listdir(folder) if name[0] != "." and "safetensors" not in name}
    return tk.fingerprint(folder), {name: Path(folder, name).read_bytes() for name in names}


def fail(error):
    raise error


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("change", [pruned, lambda c: c.map(np.negative)], ids=["config", "same"])
@pytest.mark.parametrize("how", ["error", "full disk", "ctrl-c", "kill"])
@pytest.mark.parametrize("dest", ["out", "base"])
def test_a_fault_at_any_file_call_leaves_all_old_or_all_new_or_no_config(change, how, dest):
    def save():
        source = change(tk.open("base", mode="copy"))
        tk.save_pretrained(
            source, dest, files_from=["base", "words"], max_shard_size=130, threads=1, durable=False
        )

    folder_of("words", {}, {"tokenizer_config.json": "new", "tokenizer.json": "new"})
    copy_tree("base", "fresh")
    old, outcomes = state_of("base"), Counter()
    copy_tree("base", "out")
    with injected(10**9, None) as calls:
        save()
    new = state_of(dest)
    for at in range(len(calls)):
        shutil.rmtree(dest)
        copy_tree("fresh", dest)
        error = KeyboardInterrupt() if how == "ctrl-c" else OSError(errno.ENOSPC, "No space")
        fault = partial(os._exit, 0) if how == "kill" else partial(fail, error)
        if how == "kill" and (child := os.fork()):
            os.waitpid(child, 0)
        else:
            with (
                injected(at, fault, how == "ctrl-c", stays=how == "full disk"),
                suppress(OSError, KeyboardInterrupt),
            ):
                save()
            if how == "kill":
                os._exit(0)
        if os.path.exists(f"{dest}/config.json"):
            outcomes[[old, new].index(state_of(dest))] += 1
            continue
        outcomes["no config"] += 1
        if dest == "out":
            save()
        else:
            with pytest.raises(ValueError, match=r"was cut off.*rename each file"):
                save()
            if tk.fingerprint(dest) == old[0]:
                for file in Path(dest).glob(".*.replaced"):
                    file.rename(f"{dest}/{file.stem[1:]}")
                assert state_of(dest) == old
                continue
            for file in Path(dest).glob(".*.json.*.new"):
                file.replace(f"{dest}/{file.name[1:].rsplit('.', 2)[0]}")
        assert state_of(dest) == new
    assert outcomes[0] and outcomes[1] and (how == "kill") == bool(outcomes["no config"]), outcomes


def test_two_writers_take_turns(base):
    folder_of("other", WEIGHTS, {"config.json": CONFIG, "tokenizer_config.json": "other"})
    with ThreadPoolExecutor(2) as pool:
        for _ in range(15):
            jobs = [(base, "base"), (pruned(tk.open("other")), "other")]
            list(pool.map(lambda job: tk.save_pretrained(job[0], "out", files_from=job[1]), jobs))
            count, words = len(tk.open("out")) - 1, Path("out/tokenizer_config.json").read_text()
            assert (count, words) in [(4, "base"), (3, "other")]
            assert config_in()["num_hidden_layers"] == count


@pytest.mark.parametrize("kind", ["http", "hub"])
def test_the_base_may_be_on_a_web_server_or_the_hub(fsspec, aiohttp, hub, kind):
    with serving(Web if kind == "http" else Hub) as server:
        server.files.update({file.name: file.read_bytes() for file in Path("base").iterdir()})
        options = {"endpoint": server.url, "token": False} if kind == "hub" else None
        url = "hf://o/r" if kind == "hub" else server.url + "/"
        weights = url + "model.safetensors" if kind == "http" else url
        source = pruned(tk.open(weights, storage_options=options))
        tk.save_pretrained(source, "out", files_from=url, storage_options=options)
        if kind == "http":
            assert main(["convert", weights, "cli", "--copy-files"]) == 0
            assert sorted(os.listdir("cli")) == sorted(os.listdir("out"))
    assert config_in()["num_hidden_layers"] == 3 and len(os.listdir("out")) == 5


def test_the_folder_may_be_in_a_store(base, fsspec):
    for source in (base, pruned(base)):
        tk.save_pretrained(source, "memory://published/m", files_from="base", checksums=True)
    store = fsspec.filesystem("memory")
    assert json.loads(store.cat("published/m/config.json"))["num_hidden_layers"] == 3
    assert len(store.ls("published/m")) == 5 and tk.verify("memory://published/m").checked == 4


def test_only_the_model_is_published_and_the_rest_is_listed(base, capsys):
    private = ["hf_token.txt", "train.py", "eval.json", "notes.md", "xgboost.model", ".env"]
    code = {"net.py": "from .parts import x", "parts.py": "from . import deep", "deep.py": ""}
    config = CONFIG | {"auto_map": {"AutoModel": "net.Net", "AutoConfig": "a/b--train.Config"}}
    files = {**dict.fromkeys(private, "secret"), **code, "config.json": config, "LICENSE": ""}
    folder_of("base", WEIGHTS, files)
    tk.save_tree({**WEIGHTS, "args": {"token": "secret"}}, "step")
    tk.save_pretrained(tk.open("step"), "out", files_from="base")
    assert {*code, "LICENSE", "README.md"} <= set(os.listdir("out"))
    assert not any(b"secret" in file.read_bytes() for file in Path("out").iterdir())
    assert main(["convert", "base", "more", "--copy-files", "--also", "*.md"]) == 0
    assert Path("more/notes.md").exists() and "'hf_token.txt'" in capsys.readouterr().out
    base = tk.open("base")  # which was replaced above
    tk.save_pretrained(base.cast("bf16"), "all", files_from="base", also="*")
    assert set(private) - set(os.listdir("all")) == {".env"}
    assert tk.open("all").infos[EMBED].code == "BF16"
    with pytest.raises(ValueError, match=r"'\*.png' matches no file"):
        tk.save_pretrained(base, "none", files_from="base", also=["*.png"])


def test_only_an_old_tokenizer_is_deleted_and_the_command_needs_force_for_that(capsys):
    Path("out").mkdir()
    for name in ("xgboost.model", "error.codes", "tokenizer.model"):
        Path("out", name).write_text("the only copy")
    assert main(["convert", "base", "out", "--copy-files"]) == 2
    assert "'tokenizer.model' already" in capsys.readouterr().err
    assert main(["convert", "base", "out", "--copy-files", "--force"]) == 0
    assert {"xgboost.model", "error.codes"} <= set(os.listdir("out"))
    assert not Path("out/tokenizer.model").exists()


@linux_only
def test_a_large_side_file_is_streamed_and_survives_a_save_in_place():
    with open("base/tokenizer.json", "wb") as file:
        file.truncate(513 << 20)
    code = "tk.save_pretrained(tk.open('base').cast('bf16'), sys.argv[1], files_from='base')"
    for folder in ("base", "out"):
        assert peak_mib(code, folder) < 120
        assert os.path.getsize(f"{folder}/tokenizer.json") == 513 << 20
    os.remove("out/tokenizer.json")


def test_a_whole_model_is_not_saved_beside_an_adapters_config(base):
    folder_of("run", LORA, {"adapter_config.json": {"r": 1}}, stem="adapter_model")
    with pytest.raises(ValueError, match="would load an adapter"):
        tk.save_pretrained(base, "run", files_from="base")
    assert sorted(os.listdir("run")) == ["adapter_config.json", "adapter_model.safetensors"]
