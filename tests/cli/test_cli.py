import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import forge
import numpy as np
import pytest
from support import DTYPES, W, assert_same, posix_only, windows_only

import tensorkeep as tk
from tensorkeep._cli import main
from tensorkeep._cli.program import _parser, _with_dtype

COMMAND = [sys.executable, "-m", "tensorkeep"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder of small files, checks its status and returns its output."""
    monkeypatch.chdir(tmp_path)
    tk.save(
        {"enc.0.weight": W, "enc.2.weight": W * 1e6, "head.weight": W, "n": np.arange(3)},
        "a",
        metadata={"k": "v"},
        checksums=True,
    )
    tensor = forge.tensor(forge.storage(6), (2, 3), (3, 1))
    Path("t.pt").write_bytes(
        forge.zip_file(
            {"model": {"fc.weight": tensor}, "epoch": 3, "args": {"lr": 0.1}}, {"0": W.tobytes()}
        )
    )
    Path("sloppy").write_bytes(tk.dumps({"w": W}) + b"x")

    def run(line, status=0):
        try:
            actual = main(line.split())
        except SystemExit as exit:
            actual = exit.code
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status == 2 else out

    return run


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_inspect_lists_tensors_ties_metadata_and_totals(cli):
    assert rows(cli("inspect a"))[1:] == [
        "n I64 [3] 24 B",
        "enc.0.weight F32 [2, 3] 24 B",
        "enc.2.weight F32 [2, 3] 24 B",
        "head.weight F32 [2, 3] alias",
        "",
        "alias: head.weight -> enc.0.weight",
        "metadata: k = v",
        "4 tensors, 15 parameters, 72 B, 1 alias",
    ]
    assert json.loads(cli("inspect t.pt --root model --json")) == {
        "metadata": {"format": "pt"},
        "aliases": {},
        "tensors": {"fc.weight": {"dtype": "F32", "shape": [2, 3], "nbytes": 24}},
    }


def test_the_tree_folds_by_module(cli):
    assert rows(cli("inspect a --tree"))[1:3] == [
        "enc 12 48 B " + "█" * 13,
        "0.weight F32 [2, 3] 6 24 B " + "█" * 7,
    ]
    assert "0.weight F32" not in " ".join(rows(cli("inspect a --tree --depth 1 --stats")))


def test_stats_agree_with_numpy(cli):
    values = np.random.default_rng(0).normal(1e9, 2, 300_000)
    odd = {
        "huge": np.array([-1.7e308, 1.7e308]),
        "ints": np.array([2**62 + 1]),
        "none": np.array([np.nan], DTYPES["BF16"]),
    }
    tk.save(
        {
            "w": np.append(values, [np.nan, np.inf, -np.inf]),
            "empty": W[:0],
            "c": np.complex64(3 + 4j),
            **odd,
        },
        "s",
    )
    stats = {
        name: tensor["stats"]
        for name, tensor in json.loads(cli("inspect s --stats --json"))["tensors"].items()
    }
    assert stats["w"].pop("histogram") == np.histogram(values, 16)[0].tolist()
    expected = {
        "min": values.min(),
        "max": values.max(),
        "mean": values.mean(),
        "std": values.std(),
        "nan": 1,
        "inf": 2,
    }
    assert stats["w"] == pytest.approx(expected, rel=1e-9)
    assert (
        stats["huge"]["std"],
        stats["ints"]["max"],
        stats["none"]["mean"],
        stats["c"]["min"],
    ) == (1.7e308, 2**62 + 1, None, 5)
    assert "▁▁" in cli("inspect s --stats")


def test_verify_gives_the_cause_of_each_problem(cli):
    assert "checksums of 4 tensors" in cli("verify a t.pt")
    Path("hurt").write_bytes(Path("a").read_bytes()[:-1] + b"\0")
    out = cli("verify hurt sloppy a", 1)
    assert "'enc.2.weight' is damaged" in out and "Pass --repair" in out and "a: ok" in out
    assert "absent: No such file" in cli("verify absent a", 2)


def test_diff_exits_with_one_on_a_difference(cli):
    tk.save({"w": W, "x": W}, "b")
    tk.save({"w": W + 0.5, "x": W}, "c")
    assert "w: 6 of 6 values differ, largest error 0.5" in cli("diff b c", 1)
    assert "equal" in cli("diff b c --atol 0.5")
    changed = json.loads(cli("diff b c --json", 1))["changed"]
    assert changed["w"].items() >= {"reason": "values", "max_error": 0.5, "count": 6}.items()
    assert "only in a: n" in cli("diff a b", 1)


def test_root_applies_to_the_pytorch_file_among_the_sources(cli):
    cli("convert t.pt out --root model")
    assert "equal (1 compared)" in cli("diff t.pt out --root model")
    assert "--root is for nested" in cli("diff out out --root model", 2)


def test_convert_applies_every_change(cli):
    cli(
        r"convert a out --select enc --select n$|head --exclude head --rename enc\.(\d) l.\1 "
        r"--renumber --layout pytorch flax --kind ^l linear --cast float16 --saturate "
        r"--cast-ints int8 --checksums --max-shard-size 12"
    )
    expected = {
        "l.0.kernel": W.T.astype("f2"),
        "l.1.kernel": np.minimum(W.T * 1e6, 65504).astype("f2"),
        "n": np.arange(3, dtype="i1"),
    }
    assert_same(tk.load("out"), expected)
    assert tk.verify("out").checked == 3 and len(os.listdir("out")) == 4


def test_convert_merges_repairs_and_says_what_it_left_out(cli):
    out = cli("convert t.pt sloppy a out --repair --dedup none")
    assert "Left out of t.pt, as they are not tensors: 'epoch', 'args'." in out
    assert len(tk.open("out")) == 6 and not tk.open("out").aliases


def test_a_dry_run_lists_and_writes_nothing(cli):
    out = rows(cli("convert a out --dry-run --exclude ^n --rename head top --cast bf16"))
    assert (
        "head.weight F32 [2, 3] -> top.weight BF16 [2, 3]" in out
        and "n I64 [3] -> (left out)" in out
    )
    assert not os.path.exists("out")


@pytest.mark.parametrize("options", ["", "--max-shard-size 24"])
def test_convert_overwrites_only_with_force(cli, options):
    cli(f"convert a out {options}")
    assert "--force" in cli(f"convert t.pt out {options}", 2)
    assert len(tk.open("out")) == 4
    cli(f"convert t.pt out --force {options}")
    assert list(tk.open("out")) == ["model.fc.weight"]


def test_meta_shows_and_changes(cli):
    assert cli("meta a") == "k=v\n"
    assert cli("meta a --set x=1=2 --delete k") == "x=1=2\n"
    assert tk.open("a").metadata == {"x": "1=2"} and tk.verify("a").checked == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect sloppy", "Pass --repair"),
        ("inspect t.pt --root nope", "for --root. The keys there are: 'model'"),
        ("convert a out --cast float16", "pass --saturate"),
        ("convert a out --cast nope", "bfloat16"),
        ("convert a out --layout pytorch flax", "no rule in --kind"),
        ("convert a out --rename zzz y", "Correct it, or leave it out"),
        ("convert a out --select zzz", "'zzz' matches no name"),
        ("convert a a out", "--on-conflict first or last"),
        ("convert a out --max-shard-size big", "--max-shard-size must"),
        ("convert a .", "pass --max-shard-size"),
        ("diff a a --atol -1", "--rtol and --atol"),
        ("meta a --set x", "KEY=VALUE"),
        ("meta a --delete x", "no key 'x'"),
        ("meta t.pt --set a=b", "Convert it first"),
        ("convert a out/", "pass --max-shard-size"),
        ("convert a out.pt", "writes safetensors"),
        ("inspect owner/model-1.5b", "write hf://owner/model-1.5b"),
        ("frobnicate", "--help"),
    ],
)
def test_an_error_names_flags_and_exits_with_two(cli, line, message):
    assert message in cli(line, 2)
    assert not os.path.exists("out")


def test_control_characters_never_reach_the_terminal(cli):
    evil = "\x1b]0;x\x07\r\n\x9b\x7f\u202e"
    tk.save({evil: W, f"{evil}.tied": W}, "e", metadata={evil: evil})
    Path("cut").write_bytes(Path("e").read_bytes()[:-1])
    lines = {
        "inspect e": 0,
        "inspect e --tree --stats": 0,
        "inspect e --json": 0,
        "meta e": 0,
        "diff e a": 1,
    }
    lines |= {"convert e o --dry-run": 0, "convert e o": 0, "verify cut": 1, "inspect cut": 2}
    for line, status in lines.items():
        out = cli(line, status)
        assert "1b]0;x" in out and out.replace("\n", "").isprintable()


def test_standard_input_and_an_ascii_terminal():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [*COMMAND, "inspect", "-", "--tree"],
        input=tk.dumps({"é": W}),
        capture_output=True,
        env=environment,
        check=True,
    )
    assert b"\\xe9" in done.stdout and b"####" in done.stdout


@posix_only
@pytest.mark.parametrize("how", ["closed pipe", "interrupt"])
@pytest.mark.slow
def test_no_traceback_for_a_closed_pipe_or_ctrl_c(path, how):
    tk.save({str(i): np.zeros(1) for i in range(20_000)}, path)
    with subprocess.Popen(
        [*COMMAND, "inspect", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == (
            b"tensorkeep: interrupted\n" if how == "interrupt" else b""
        )
    assert process.returncode == 2


def test_a_bar_shows_on_a_terminal_only(tqdm, cli, capsys, monkeypatch):
    real = tqdm.tqdm
    monkeypatch.setattr(
        tqdm, "tqdm", lambda **options: real(**options | {"delay": 0, "mininterval": 0})
    )
    main(["convert", "a", "quiet"])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["convert", "a", "loud"])
    assert "writing: 100%" in capsys.readouterr().err


def layers(count):
    return {f"layers.{i}.{part}": W + i for i in range(count) for part in ("q", "k")}


def test_inspect_selects(cli):
    assert list(json.loads(cli("inspect a --select ^enc --json"))["tensors"]) == [
        "enc.0.weight",
        "enc.2.weight",
    ]
    assert "matches no name" in cli("inspect a --select absent", 2)


def test_the_tree_folds_a_run_of_identical_layers(cli):
    tk.save(layers(40) | {"layers.40.q": np.ones(7)}, "deep")
    lines = rows(cli("inspect deep --tree"))
    assert len(lines) < 15
    assert any("39" in line for line in lines) and any("[7]" in line for line in lines)


@pytest.mark.parametrize("flags", ["", "--tree", "--stats"])
def test_a_table_fits_the_terminal(cli, monkeypatch, flags):
    tk.save({"start." + "long" * 40 + ".end": W}, "wide")
    assert "long" * 40 in cli(f"inspect wide {flags}")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "100")
    assert max(map(len, cli(f"inspect wide {flags}").splitlines())) <= 100


def test_a_long_list_of_names_is_cut_short(cli):
    tk.save(layers(500), "deep")
    assert len(cli("diff a deep", 1).splitlines()) < 40
    assert len(json.loads(cli("diff a deep --json", 1))["only_b"]) == 1000


def test_a_message_keeps_the_text_of_a_path(cli):
    name = "root=3/max_shard_size.safetensors"
    Path(name).parent.mkdir()
    Path(name).write_bytes(Path("sloppy").read_bytes())
    message = cli(f"inspect {name}", 2)
    assert name in message and "--repair" in message


def test_stem_and_variant_pick_from_a_folder(cli):
    for value, (stem, variant) in enumerate([("unet", None), ("unet", "fp16"), ("vae", None)]):
        tk.save({"w": W + value}, "f", max_shard_size=100, stem=stem, variant=variant)
    assert "--stem" in cli("inspect f", 2)
    cli("convert f out --stem unet --variant fp16")
    assert_same(tk.load("out"), {"w": W + 1})


def test_convert_averages_and_copies_files(cli):
    for value in range(3):
        tk.save({"w": W + value}, f"m{value}", max_shard_size=100)
    Path("m0/config.json").write_text('{"size": 1}')
    cli("convert m0 m1 m2 mean --average --copy-files")
    assert_same(tk.load("mean"), {"w": W + 1})
    assert json.loads(Path("mean/config.json").read_text()) == {"size": 1}


@windows_only
def test_wildcards_are_expanded(cli):
    for name in "xy":
        tk.save({name: W}, f"{name}.safetensors")
    cli("convert *.safetensors both")
    assert sorted(tk.load("both")) == ["x", "y"]


@pytest.fixture
def with_nans(cli):
    names = [f"model.language_model.layers.{i}.self_attn.q_proj.weight" for i in (10, 11)]
    bad = np.array([[np.nan, np.inf, 1.2345e-7], [np.nan, -1234.5, 2]], DTYPES["BF16"])
    tk.save({names[0]: W * -1.2345e-7, names[1]: bad}, "nans")
    return names


@pytest.mark.parametrize("flags", ["--stats", "--stats --tree"])
def test_at_80_columns_the_tensor_with_nans_can_be_told(cli, with_nans, monkeypatch, flags):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    table, rest = cli(f"inspect nans {flags}").split("\n\n")
    [row] = [line for line in table.splitlines() if "11.self_attn.q_proj.weight" in line]
    assert row.split()[-2:] == ["2", "1"] and table.splitlines()[0].split()[-2:] == ["nan", "inf"]
    assert max(map(len, table.splitlines())) <= 80 and "…" not in table
    assert f"not finite: {with_nans[1]} (2 NaN, 1 inf)" in rest


def test_verify_finds_values_that_are_not_finite(cli, with_nans):
    assert "ok" in cli("verify nans") and "all values are finite" in cli("verify a --finite")
    assert f"'{with_nans[1]}' holds 2 NaN and 1 infinite" in cli("verify nans --finite", 1)
    first, second = json.loads(cli("verify a nans --finite --json", 1))["sources"]
    assert first == {"source": "a", "ok": True, "problems": [], "checked": 4, "nonfinite": {}}
    assert second["nonfinite"] == {with_nans[1]: {"nan": 2, "inf": 1}} and not second["ok"]


def test_diff_can_gate_a_cast_and_names_nans(cli, with_nans):
    values = np.linspace(-3, 3, 999, dtype="f4")
    tk.save({"a": values, "b": values * 1e-6, "exact": W}, "full")
    cli("convert full half --cast float16")
    assert "dtype F16 -> F32" in cli("diff half full --rtol 0.001 --select a", 1)
    assert "equal (2 compared)" in cli("diff half full --rtol 0.001 --ignore-dtype --select a")
    worst = cli("diff half full --ignore-dtype --sort", 1).splitlines()
    assert [line[0] for line in worst[:2]] == ["b", "a"] and "cosine 0.9999" in worst[0]
    assert cli("diff half full --sort error", 1).startswith("a:")
    assert "matches no name" in cli("diff half full --select absent", 2)
    assert f"NaNs in {with_nans[1]}: 2 in A, 2 in B" in cli("diff nans nans")
    assert json.loads(cli("diff nans nans --json"))["nans"] == {with_nans[1]: [2, 2]}


def test_renumber_leaves_a_list_that_lost_nothing(cli):
    tk.save(layers(3) | {"mlp.0.w": W, "mlp.2.w": -W}, "deep")
    for dest, flag in [("all", ["--renumber"]), ("some", ["--renumber-only", r"layers.(\d+)"])]:
        assert main(["convert", "deep", dest, "--exclude", "layers.1", *flag]) == 0
        assert {"layers.1.q", "mlp.2.w"} <= tk.open(dest).keys()
    assert "exactly one group" in cli("convert deep x --renumber-only layers", 2)
    assert "captures no module's number" in cli("convert deep x --renumber-only (layers)", 2)


def test_no_error_is_one_endless_line(cli):
    names = [f"{'long.' * 15}{i}" for i in range(99)]
    tk.save({f"{n}.lora_{part}.weight": W + 0 for n in names for part in "AB"}, "lora")
    for line in ("convert a out --lora lora", "convert lora out --layout pytorch flax"):
        assert max(map(len, cli(line, 2).splitlines())) <= 400


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "convert", "meta"])
def test_help_has_examples_that_parse(cli, command):
    lines = (
        cli(f"{command} --help").partition("examples:")[2].replace("\\\n", "").strip().splitlines()
    )
    assert lines and all(_parser().parse_args(_with_dtype(shlex.split(own)[1:])) for own in lines)


@pytest.mark.parametrize(("dtype", "step"), [("float32", 2**-9), ("float16", 2**-9), ("bf16", 0)])
def test_a_cast_is_the_only_rounding_of_a_merge_or_an_average(cli, dtype, step):
    ones = np.ones((2, 3), "bfloat16")
    tk.save({"fc.weight": ones}, "x")
    tk.save({"fc.weight": np.full((2, 3), 1 + 2**-7, "bfloat16")}, "y")
    up = np.full((2, 1), 2**-9, "f4")
    tk.save({"fc.lora_A.weight": np.ones((1, 3), "f4"), "fc.lora_B.weight": up}, "lora")
    cli(f"convert x merged --lora lora --cast {dtype}")
    cli(f"convert x x x y mean --average --cast {dtype}")
    for name in ("merged", "mean"):
        assert (tk.load(name)["fc.weight"].astype("f8") == 1 + step).all()


def test_dequantizing_goes_straight_to_the_dtype_of_a_cast(cli):
    scale = np.array(1 + 2**-12, "f4")
    tk.save({"w": np.ones((2, 2)).astype("float8_e4m3fn"), "w_scale": scale}, "q", stem="model")
    Path("q/config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    cli("convert --dequantize q plain --cast float32")
    assert (tk.load("plain")["w"] == scale).all()


def test_verify_finite_goes_on_past_a_delta(cli, capsys):
    tk.save_delta({"w": W}, "delta", base={"w": -W})
    assert main(["verify", "delta", "a", "--finite", "--json"]) == 2
    assert [own["ok"] for own in json.loads(capsys.readouterr().out)["sources"]] == [False, True]


def piped(line, data):
    return subprocess.run([*COMMAND, *line.split()], input=data, capture_output=True, check=False)


def test_inspect_gives_offsets_from_the_start_of_a_file_on_a_pipe():
    data = tk.dumps({"a": W, "b": -W})
    found = json.loads(piped("inspect - --json", data[:-48]).stdout)["tensors"]["b"]
    assert data[found["start"] : found["stop"]] == (-W).tobytes()


def test_verify_and_convert_take_a_pipe(path):
    data = tk.dumps({"w": W}, checksums=True)
    assert tk.fingerprint(data).encode() in piped("verify - --fingerprint", data).stdout
    outcomes = [piped("verify -", given).returncode for given in (data, data[:-1], data + b"x")]
    assert outcomes == [0, 1, 1]
    subprocess.run([*COMMAND, "convert", "-", path, "--align", "4096"], input=data, check=True)
    assert path.read_bytes()[4096:] == W.tobytes()


def test_an_upload_of_another_format_does_not_pass(cli):
    Path("upload.safetensors").write_bytes(Path("t.pt").read_bytes())
    assert "is named as safetensors" in cli("verify upload.safetensors", 1)
    assert "not a safetensors file" in cli("verify t.pt --format safetensors", 1)
    for line in ("inspect t.pt", "convert t.pt out", "diff a t.pt"):
        assert "not a safetensors file" in cli(f"{line} --format safetensors", 2)
