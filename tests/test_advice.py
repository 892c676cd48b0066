"""Easy mistakes get a warning or a clear error, and what a message advises works when followed."""

import io
import re

import ml_dtypes
import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk
from tensorkeep._cli import main

FACTORS = {"m.lora_A.weight": W[:1], "m.lora_B.weight": W[:, :1] + 1}
TAKE_OPTIONS = {
    "open": tk.open,
    "load": tk.load,
    "load_tree": tk.load_tree,
    "restore": lambda source, **options: tk.restore({}, source, strict=False, **options),
    "load_into": lambda source, **options: tk.load_into({}, source, strict=False, **options),
}
TAKE_NONE = {
    "diff": lambda source: tk.diff(source, FACTORS),
    "merge": tk.merge,
    "combine": lambda source: tk.combine(abs, source),
    "lora": tk.adapters.lora,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sloppy", "several"])
def trouble(request, tmp_path):
    """A source, the advice that it gets, and how to follow that in Python and in a shell."""
    if request.param == "sloppy":
        (tmp_path / "source").write_bytes(tk.dumps(FACTORS) + b"\0\0")
        return "source", "repair=True", {"repair": True}, ["--repair"]
    for stem in "ab":
        tk.save(FACTORS, "source", stem=stem)
    return "source", "stem=", {"stem": "a"}, ["--stem", "a"]


@pytest.mark.parametrize("name", [*TAKE_OPTIONS, *TAKE_NONE])
def test_an_option_that_an_error_names_can_be_passed(name, trouble):
    source, advice, options, _ = trouble
    with pytest.raises(tk.FormatError, match=advice) as caught:
        (TAKE_OPTIONS | TAKE_NONE)[name](source)
    if name in TAKE_OPTIONS:
        TAKE_OPTIONS[name](source, **options)
    else:
        assert f"{name} has no such option: pass it to tensorkeep.open" in str(caught.value)
        TAKE_NONE[name](tk.open(source, **options))


def test_verify_and_the_functions_that_change_a_file_advise_what_they_take(trouble):
    source, advice, options, _ = trouble
    assert advice in tk.verify(source).problems[0] and tk.verify(source, **options).ok
    for change in (tk.update, tk.set_metadata):
        with pytest.raises(tk.FormatError, match=advice) as caught:
            change(source, {})
        assert ("first save what tensorkeep.open gives" in str(caught.value)) == (
            "repair" in options
        )
    if "repair" in options:
        tk.save(tk.open(source, mode="copy", **options), source)
        options = {}
    tk.update(source, {"w": W}, **options)
    tk.set_metadata(source, {"k": "v"}, **options)


@pytest.mark.parametrize(
    "command", ["inspect {}", "verify {}", "diff {0} {0}", "convert {} out", "meta {}"]
)
def test_a_flag_that_an_error_names_can_be_passed(command, trouble, capsys):
    source, _, _, flags = trouble
    arguments = command.format(source).split()
    assert main(arguments) and flags[0] in "".join(capsys.readouterr())
    assert main([*arguments, *flags]) == 0


def test_a_lora_and_a_change_of_metadata_get_advice_that_the_command_takes(trouble, capsys):
    source, _, _, flags = trouble
    tk.save({"m.weight": W}, "base")
    assert main(["convert", "base", "out", "--lora", source]) == 2
    if flags == ["--repair"]:
        assert main(["convert", "base", "out", "--lora", source, "--repair"]) == 0
        assert main(["meta", source, "--set", "k=v"]) == 2
        assert "convert --repair" in capsys.readouterr().err
        assert main(["convert", source, source, "--repair", "--force"]) == 0
        assert main(["meta", source, "--set", "k=v"]) == 0
    else:
        assert "name the adapter's file" in capsys.readouterr().err
        assert main(["convert", "base", "out", "--lora", f"{source}/a.safetensors"]) == 0


def test_an_overflow_outside_a_cast_says_how_to_clamp():
    large, half = W * 1e5, {"m.weight": np.full((2, 3), 6e4, "f2")}
    fp8 = {"w": W.astype(ml_dtypes.float8_e4m3fn), "w_scale": np.array(1e5, "f4")}
    adapter = tk.adapters.lora(FACTORS, scale=1e4)
    for work in [
        lambda dtype: tk.open(fp8).dequantize(dtype, config={"quant_method": "fp8"}),
        lambda dtype: tk.open(half).cast(dtype).adapt(adapter),
        lambda dtype: tk.combine(lambda x: x * 2, tk.open(half).cast(dtype)),
        lambda dtype: tk.open(tk.restore({"w": W.astype(dtype)}, {"w": large})[0]),
    ]:
        with pytest.raises(ValueError, match="wider dtype") as caught:
            tk.load(work("float16"))
        [call] = re.findall(r"cast\(.*\)", str(caught.value))
        [array] = tk.load(eval(f"wide.{call}", {"wide": work("float32")})).values()
        assert array.max() == 65504


def test_the_advice_of_a_save_works():
    tk.save({"w": W}, "folder", stem="diffusion_pytorch_model")
    with pytest.raises(IsADirectoryError, match="pass max_shard_size"):
        tk.save({"w": W}, "folder")
    with pytest.raises(ValueError, match="stem='diffusion_pytorch_model' to replace"):
        tk.save({"w": -W}, "folder", max_shard_size="1GB")
    tk.save({"w": -W}, "folder", stem="diffusion_pytorch_model")
    assert_same(tk.load("folder", mode="copy"), {"w": -W})
    with pytest.raises(TypeError, match=r"use tk\.save_tree"):
        tk.save({"w": W, "step": 1}, "m")
    tk.save_tree({"w": W, "step": 1}, "m")
    with pytest.raises(ValueError, match="on_conflict='first'"):
        tk.merge("m", "m")
    assert list(tk.merge("m", "m", on_conflict="first")) == ["w"]
    with pytest.raises(ValueError, match="pass strict=False"):
        tk.open("m").rename(("x", "y"))
    assert list(tk.open("m").rename(("x", "y"), strict=False)) == ["w"]


def test_a_folder_with_the_name_of_a_file_is_pointed_out():
    with pytest.warns(tk.TensorkeepWarning, match="take it for a file"):
        tk.save({"w": W}, "out/model.safetensors", max_shard_size="1GB")
    with pytest.raises(IsADirectoryError, match=r"name of a file\. Open it by name"):
        tk.open("out")
    assert list(tk.open("out/model.safetensors")) == ["w"]
    with pytest.raises(IsADirectoryError, match=r"name of a file\. Remove it"):
        tk.save({"w": W}, "out", max_shard_size="1GB")


def test_swapped_arguments_are_named():
    tk.save(tensors := {"w": W.copy()}, "m")
    for call, message in [
        (lambda: tk.save("m", tensors), "tensors come first"),
        (lambda: tk.save(io.BytesIO(), tensors), "tensors come first"),
        (lambda: tk.save_tree("m", tensors), "tensors come first"),
        (lambda: tk.BackgroundSaver().save("m", tensors), "tensors come first"),
        (lambda: tk.update(tensors, "m"), "first argument is a path"),
        (lambda: tk.set_metadata({"k": "v"}, "m"), "first argument is a path"),
        (lambda: tk.combine("m", "m", max), "takes a function, and then"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    for function in (tk.restore, tk.load_into):
        with pytest.raises(TypeError, match="template comes first"):
            function("m", tensors, strict=False)


def test_a_save_from_within_a_save_to_the_same_folder_is_refused_and_does_not_hang():
    def again(*_):
        tk.save({"w": W}, "folder", max_shard_size=24)

    with pytest.raises(OSError, match="another folder"):
        tk.save({"w": W}, "folder", max_shard_size=24, progress=again)


@pytest.mark.parametrize(
    "work",
    [
        lambda c, **strict: c.select("w", "x", **strict),
        lambda c, **strict: c.select(exclude=["x", "y"], **strict),
        lambda c, **strict: tk.merge(c, c.select(where="x", **strict)),
        lambda c, **strict: c.cast("float16", where="x", **strict),
        lambda c, **strict: c.map(np.negative, where="x", **strict),
        lambda c, **strict: c.transpose("x", **strict),
        lambda c, **strict: c.partition(0, 2, {"x": 0}, **strict),
        lambda c, **strict: tk.combine(np.negative, c, where="x", **strict),
    ],
)
def test_a_pattern_that_matches_nothing_raises_unless_not_strict(work):
    with pytest.raises(ValueError, match=r"'x'.* matches no name.*pass strict=False"):
        work(tk.open({"w": W}))
    assert_same(tk.load(work(tk.open({"w": W}), strict=False)), {"w": W})


def test_one_of_several_exclusions_is_enough():
    assert list(tk.open({"w": W, "v": W}).select(exclude=["x", "v"])) == ["w"]


def test_advice_does_not_depend_on_the_path(tmp_path):
    (tmp_path / "stem=a").write_bytes(b"abc")
    with pytest.raises(tk.FormatError) as caught:
        tk.merge("stem=a")
    assert "no such option" not in str(caught.value)
