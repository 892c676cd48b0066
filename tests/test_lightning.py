import os

import pytest

import tensorkeep as tk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.fixture(scope="module")
def net(lightning, torch):
    class Net(lightning.LightningModule):
        def __init__(self, width=4, rate=0.05):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
            )

        def training_step(self, batch, index):
            loss = (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss, on_epoch=True, on_step=False)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]

    return Net


@pytest.mark.parametrize("first_writer", ["ours", "torch"])
def test_a_trainer_resumes_bit_for_bit_with_its_top_k(
    lightning, torch, net, tmp_path, first_writer
):
    from tensorkeep.lightning import TensorkeepIO, load_from_checkpoint

    data = torch.utils.data.DataLoader(torch.arange(48.0).reshape(16, 3).sin(), 4)

    def fit(name, epochs, seed, is_ours=True, resume=None):
        torch.manual_seed(seed)
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / name, monitor="loss", save_top_k=2, save_last=True
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        plugins = [TensorkeepIO()] if is_ours else []
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", callbacks=[keeper], plugins=plugins, **quiet
        )
        trainer.fit(model := net(width=5), data, ckpt_path=resume)
        return model, keeper

    whole, expected = fit("whole", 6, 0, is_ours=False)
    fit("broken", 3, 0, first_writer == "ours")
    resumed, keeper = fit("broken", 6, 1, resume=tmp_path / "broken" / "last.ckpt")
    assert tk.diff(whole.state_dict(), resumed.state_dict()).equal
    assert sorted(os.listdir(tmp_path / "broken")) == sorted(os.listdir(tmp_path / "whole"))
    assert keeper.best_model_score == expected.best_model_score
    assert tk.open(keeper.best_model_path, format="safetensors", verify=True)
    for folder in ("broken", "whole"):
        model = load_from_checkpoint(net, tmp_path / folder / "last.ckpt", rate=1.0)
        assert dict(model.hparams) == {"width": 5, "rate": 1.0}
        assert tk.diff(model.state_dict(), whole.state_dict()).equal


def test_nothing_that_a_file_names_is_imported(lightning, net, torch, path):
    from tensorkeep.lightning import load_from_checkpoint

    checkpoint = {"state_dict": net().state_dict(), "pytorch-lightning_version": "2.6.0"}
    tk.save_tree(checkpoint | {"hyper_parameters": {"_instantiator": "absent.function"}}, path)
    assert type(load_from_checkpoint(net, path)) is net
    torch.save(checkpoint | {"hyper_parameters": {"kind": range(3).__iter__()}}, path)
    with pytest.raises(tk.UnsupportedError, match=r"hyper_parameters\.kind"):
        load_from_checkpoint(net, path)


@pytest.mark.parametrize("key", ["hyper_parameters", "hparams", "module_arguments"])
def test_a_function_that_a_file_names_is_never_reached(lightning, torch, path, key):
    from tensorkeep.lightning import TensorkeepIO, load_from_checkpoint

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

    saved = {"state_dict": {"w": torch.ones(1)}, "pytorch-lightning_version": lightning.__version__}
    TensorkeepIO().save_checkpoint(saved | {key: {"_instantiator": "os.abort"}}, path)
    assert load_from_checkpoint(Net, path).w.item() == 1
