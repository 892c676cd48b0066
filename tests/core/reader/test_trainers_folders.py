"""The folders of Lightning, Megatron and DeepSpeed, and the limits of large ones."""

import pickle
from argparse import Namespace

import pytest
from support import assert_same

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


def test_a_zero_checkpoint_is_named_and_never_gives_empty_weights(torch, tmp_path):
    (step := tmp_path / "global_step5").mkdir()
    (tmp_path / "zero_to_fp32.py").touch()
    state = {"module": {"w": torch.empty(0)}, "param_shapes": [{"w": torch.Size([2, 3])}]}
    torch.save(state, file := step / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    torch.save({"flat": torch.ones(3)}, step / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    for source, root in [(tmp_path, None), (step, None), (file, None), (file, "module")]:
        with pytest.raises((tk.Error, FileNotFoundError), match=r"DeepSpeed.*zero_to_fp32"):
            tk.load(source, root=root)
