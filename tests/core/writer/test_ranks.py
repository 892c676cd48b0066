"""Real gloo processes on loopback: saves from many ranks, and what torch's own saves leave."""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_same, linux_only, run_python

import tensorkeep as tk

pytestmark = linux_only
WORKER = Path(__file__).with_name("ranks_worker.py")


def launch(job, ranks, folder):
    command = [
        [sys.executable, WORKER, job, str(rank), str(ranks), folder] for rank in range(ranks)
    ]
    paths = [str(WORKER.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    processes = [subprocess.Popen(own, env=os.environ | settings) for own in command]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def worker(torch):
    return runpy.run_path(str(WORKER))


@pytest.fixture(scope="module")
def saved(torch, reference, tmp_path_factory):
    launch("save_and_load", 3, folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.fixture
def whole(worker):
    return {name: value for name, value in worker["whole_tensors"]().items() if name != "tied"}


def test_three_ranks_save_what_one_process_would(saved, worker):
    assert_same(tk.load(saved / "many", verify=True), worker["whole_tensors"]())


def test_two_ranks_take_every_pair_of_options_and_all_raise_if_they_disagree(
    torch, reference, fsspec, tmp_path
):
    launch("pairs_and_disagreements", 2, tmp_path)
    assert list(tk.open(tmp_path / "out")) == ["a", "b"]


def test_a_mesh_of_two_axes(torch, tmp_path):
    launch("two_axes", 4, tmp_path)
    assert_same(tk.load(tmp_path / "verl"), dict.fromkeys("012", torch.arange(120.0).view(8, 15)))
    with pytest.raises(tk.UnsupportedError, match="'3' has a layout that cannot be read"):
        tk.open(tmp_path / "strided")


@pytest.mark.parametrize("ranks", [2, 4])
def test_batch_norm_zero_and_stages_resume_exactly_and_load_on_other_layouts(
    torch, worker, tmp_path, ranks
):
    launch("layouts", ranks, tmp_path)

    def alone(name):
        manager = tk.CheckpointManager(tmp_path / name)
        manager.load_into(state := worker["laid_out"]("plain"))
        assert tk.verify(manager.path(2)).ok and len(state["optimizer"].state) == 16
        assert tk.load_tree(tk.open(manager.path(2)).cast("float64")).keys() == state.keys()
        assert state["optimizer"].param_groups[1]["lr"] == 0.0025
        parameters = dict(state["model"].named_parameters())
        moments = {n: state["optimizer"].state[p] for n, p in parameters.items()}
        return tk.flatten({"weights": parameters, "moments": moments})

    for name in [path.name for path in tmp_path.glob("*-as-*")]:
        assert tk.diff(alone(name), alone(name.partition("-")[0])).equal
    if ranks == 2:
        assert tk.diff(alone("zero"), alone("ddp")).equal
        stored = tk.open(tmp_path / "ddp" / "step-00000002")
        assert "__rank_1_of_2__.model.module.0.1.running_mean" in stored
        assert not [name for name in stored if name.startswith("__") and "batches" in name]


def test_no_rank_holds_much_more_than_its_pieces(torch, tmp_path):
    launch("memory", 2, tmp_path)
    assert tk.open(tmp_path / "m").sliced("w")[-1, 4095:4097].tolist() == [0, 1]
    (tmp_path / "m").unlink()


def test_fsdp2_is_saved_on_three_ranks_and_resumed_on_two(torch, transformers, worker, tmp_path):
    launch("fsdp", 3, tmp_path)
    launch("fsdp", 2, tmp_path)
    assert tk.diff(tmp_path / "run", tmp_path / "again").equal
    assert tk.load_tree(tmp_path / "end", root="step") == 4
    assert tk.diff(tmp_path / "verl3", tk.open(tmp_path / "run", root="model")).equal
    assert tk.open(tmp_path / "verl3").aliases
    model = worker["llama"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    tk.load_into({"model": model, "optimizer": optimizer, "step": 0}, tmp_path / "run")
    worker["train"](model, optimizer)
    assert tk.diff(tk.open(tmp_path / "end", root="model"), model.state_dict(), atol=1e-6).equal
    model.config.save_pretrained(tmp_path / "model")
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model")
    tokens = worker["TOKENS"]
    assert torch.allclose(loaded(tokens).logits, model(tokens).logits, atol=1e-5)


def test_a_managed_fsdp2_run_stops_on_one_ranks_signal_and_resumes_bit_for_bit(torch, tmp_path):
    launch("managed", 2, tmp_path)
    whole, broken = (tmp_path / name / "step-00000006" for name in ("whole", "broken"))
    assert tk.diff(whole, broken).equal
    assert tk.load_tree(whole, root="rng") == tk.load_tree(broken, root="rng")
    launch("managed", 3, tmp_path)
    assert tk.diff(tk.open(whole).select("^(model|optimizer)"), tmp_path / "3").equal


def test_both_kinds_of_torchs_checkpoint_open_as_whole_tensors(saved, whole, mode):
    assert_same(tk.load(saved / "ranks", mode=mode), whole)
    checkpoint = tk.open(saved / "distcp", mode=mode, root="model", verify=True)
    assert_same(tk.loads(tk.dumps(pickle.loads(pickle.dumps(checkpoint)))), whole)
    assert_same(checkpoint.sliced("large")[::-7, 800:900], whole["large"].numpy()[::-7, 800:900])
    tree = tk.load_tree(saved / "distcp", mode=mode)
    assert (tree["step"], tree["config"]) == (7, {"betas": (0.9, 0.99), "sizes": [1, 2]})
    assert_same(tree["layers"][1]["w"], whole["few"] * 2)
    assert tk.verify(saved / "distcp") == tk.Verification([], len(whole) + 2)
    assert tk.open(saved / "ranks").metadata == {"format": "pt"}


def test_a_torch_save_of_each_rank_opens_as_whole_tensors(saved, whole, mode):
    checkpoint = pickle.loads(pickle.dumps(tk.open(saved / "verl", mode=mode)))
    assert_same(tk.loads(tk.dumps(checkpoint)), whole)
    assert_same(checkpoint.sliced("large")[::-7, 800:900], whole["large"].numpy()[::-7, 800:900])


def test_a_rank_from_another_step_is_an_error(saved, torch, tmp_path):
    shutil.copytree(saved / "verl", folder := tmp_path / "verl")
    file = folder / "model_world_size_3_rank_1.pt"
    file.write_bytes(file.read_bytes().replace(*[bytes(torch.ones(3).numpy() * n) for n in (1, 2)]))
    with pytest.raises(tk.FormatError, match=r"'plain'.*another step"):
        tk.open(folder, verify=False)
    torch.save({"lr_scheduler": {"last_epoch": 6}}, folder / "extra_state_world_size_3_rank_2.pt")
    with pytest.raises(tk.FormatError, match=r"rank_2\.pt' is from another step"):
        tk.open(folder)


def test_they_consolidate_without_torch(saved, whole, tmp_path):
    code = """
        import sys; sys.modules["torch"] = None
        from tensorkeep._cli import main
        assert main(["convert", *sys.argv[1:]]) == 0
    """
    assert "'step'" in run_python(code, saved / "distcp", tmp_path / "all")
    run_python(code, saved / "distcp", tmp_path / "model", "--root", "model")
    assert_same(tk.load(tmp_path / "model"), whole)
    run_python(code, saved / "verl", tmp_path / "verl")
    assert_same(tk.load(tmp_path / "verl"), whole)


@pytest.mark.parametrize(
    ("kind", "lost", "message"),
    [
        ("distcp", "__2_0.distcp", r"lacks '__2_0\.distcp'"),
        ("verl", "model_world_size_3_rank_2.pt", "lacks the file of rank 2"),
        ("distcp", ".metadata", r"no \.metadata"),
        ("ranks", "shard-00001-model-00001-of-00001.safetensors", "shard-00001-"),
        ("ranks", "shard-00002-model-00001-of-00001.safetensors", "shard-00002-"),
    ],
)
def test_a_missing_rank_is_an_error(saved, tmp_path, kind, lost, message):
    shutil.copytree(saved / kind, tmp_path / kind)
    (tmp_path / kind / lost).unlink()
    with pytest.raises((tk.FormatError, FileNotFoundError), match=message):
        tk.open(tmp_path / kind)


def test_a_part_does_not_pass_for_the_whole(saved):
    with pytest.raises(tk.FormatError, match=r"several zip archives.*its folder"):
        tk.open(saved / "distcp" / "__0_0.distcp")
    with pytest.raises(tk.FormatError, match="Open its folder"):
        tk.open(saved / "distcp" / ".metadata")
    with pytest.raises(tk.UnsupportedError, match=r"'w' is a DTensor.*full_tensor"):
        tk.load(saved / "piece.pt")
