"""The folders of Lightning, Megatron and DeepSpeed, and the limits of large ones."""

import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, copy_tree

import tensorkeep as tk
from tensorkeep._core.header import limits

pytestmark = pytest.mark.filterwarnings("ignore:::torch")


def test_lightnings_folder_opens_as_its_own_loader_gives_it(torch, lightning, tmp_path):
    from lightning.fabric.strategies.fsdp import _distributed_checkpoint_save

    weights = torch.nn.Linear(2, 3).state_dict()
    _distributed_checkpoint_save({"state_dict": weights}, tmp_path)
    torch.save({"epoch": 4, "callbacks": {"best": torch.tensor(0.5)}}, tmp_path / "meta.pt")
    tree = tk.load_tree(pickle.loads(pickle.dumps(tk.open(tmp_path))))
    assert (tree["epoch"], tree["callbacks"]["best"]) == (4, 0.5)
    assert_same(tk.load(tmp_path, root="state_dict"), weights)


def test_megatrons_common_state_is_merged_and_a_clash_is_refused(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(
        {"fc.weight": torch.ones(2), "optimizer": {"m": torch.ones(2)}}, checkpoint_id=tmp_path
    )
    common = {"args": Namespace(lr=0.1), "iteration": 9, "optimizer": {"groups": [{"lr": 0.1}]}}
    torch.save(common, tmp_path / "common.pt")
    tree = tk.load_tree(tmp_path)
    assert list(tk.open(tmp_path)) == ["fc.weight", "optimizer.m"]
    assert (tree["iteration"], list(tree["optimizer"])) == (9, ["m", "groups"])
    torch.save({"optimizer": {"m": 1}}, tmp_path / "common.pt")
    with pytest.raises(tk.FormatError, match=r"both hold 'optimizer\.m'"):
        tk.load_tree(tmp_path)


def test_the_data_files_raise_the_limit_of_the_listing(torch, tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    dcp.save({str(i): torch.ones(1) for i in range(50)}, checkpoint_id=tmp_path)
    monkeypatch.setattr(limits, "LISTING_STEPS", 1000)
    assert len(tk.open(tmp_path)) == 50
    (tmp_path / "__0_0.distcp").write_bytes(b"")
    with pytest.raises(tk.FormatError, match="limit of 1,000 steps"):
        tk.open(tmp_path)


@pytest.fixture(params=[1, 3])
def zero(request, tmp_path):
    """A copy of a run that DeepSpeed 0.20.4 saved on two ranks, and what its own script gives."""
    samples = Path(__file__).parents[2] / "data" / "deepspeed"
    copy_tree(samples / f"stage-{request.param}", tmp_path / "run")
    return tmp_path / "run", tk.load(samples / f"stage-{request.param}-merged.pt")


def test_zero_opens_as_deepspeeds_script_gives_it_with_the_frozen_layer(zero, mode, tiny_chunks):
    run, expected = zero
    for source in (run, run / "global_step1"):
        opened = pickle.loads(pickle.dumps(tk.open(source, mode=mode)))
        ours = tk.loads(tk.dumps(opened))
        assert ours.keys() == {*expected, "fr.weight", "fr.bias"}
        assert_same(
            {name: ours[name].astype("f4") for name in expected},
            {n: a.astype("f4") for n, a in expected.items()},
        )
        assert ours["fc.weight"].dtype == "f4" and len(opened.aliases) == 1
        assert_same(opened.sliced("emb.weight")[3:8, ::-2], expected["emb.weight"][3:8, ::-2])
    assert tk.verify(run).ok


def test_zero_with_any_file_missing_is_an_error(zero):
    for file in list(zero[0].glob("*/*.pt")):
        file.rename(hidden := file.with_suffix(".gone"))
        with pytest.raises(tk.FormatError, match=r"lacks .*(rank_|rank )[01]"):
            tk.open(zero[0])
        hidden.rename(file)


@pytest.mark.parametrize("name", ["mp_rank_01_model_states.pt", "layer_01-model_states.pt"])
def test_zero_with_other_parallelism_is_refused(zero, name):
    (zero[0] / "global_step1" / name).touch()
    with pytest.raises(tk.UnsupportedError, match="layout that cannot be read"):
        tk.open(zero[0])


@pytest.mark.parametrize(("change", "message"), [("step", "another step"), ("size", "add up")])
def test_zero_with_a_rank_of_another_step_or_run_is_an_error(zero, torch, change, message):
    [file] = zero[0].glob("*/*rank_1_mp_rank_00_optim_states.pt")
    old = tk.load_tree(file, framework="torch")["optimizer_state_dict"]
    [key] = [key for key in old if "fp32" in key]
    flats = [flat[: -2 if change == "size" else None].clone() for flat in old[key]]
    steps = {"state": {0: {"step": torch.tensor(1.0 + (change == "step"))}}}
    torch.save({"optimizer_state_dict": {"partition_count": 2, key: flats, "inner": steps}}, file)
    with pytest.raises(tk.FormatError, match=message):
        tk.open(zero[0])


def test_one_file_of_stage_3_never_gives_empty_weights():
    step = Path(__file__).parents[2] / "data" / "deepspeed" / "stage-3" / "global_step1"
    for root in (None, "module"):
        with pytest.raises(tk.UnsupportedError, match=r"DeepSpeed.*Open the folder"):
            tk.load(step / "zero_pp_rank_0_mp_rank_00_model_states.pt", root=root)


@pytest.mark.parametrize("pattern", ["consolidated.0{}.pth", "model_rank_{}.pt"])
def test_plain_rank_files_point_to_unpartition(torch, tmp_path, pattern):
    for rank in range(2):
        torch.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / pattern.format(rank))
    with pytest.raises(tk.FormatError, match="unpartition"):
        tk.open(tmp_path)
    with pytest.raises(ValueError, match="unpartition"):
        tk.merge(*tmp_path.iterdir())


def test_the_rank_files_of_an_older_torch_open():
    """Four ranks of torch 2.6.0 saved DTensors on two meshes, and a ShardedTensor."""
    found = tk.load(Path(__file__).parents[2] / "data" / "ranks-torch-2.6")
    assert_same(found, dict.fromkeys("abc", np.arange(35, dtype="f4").reshape(7, 5)))
