"""Train a small torch model, saving in the background. Kill it at any time, and run it again."""

import sys
from pathlib import Path

import torch

import tensorkeep as tk


def train(path, steps=40, after_step=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(), torch.nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    state["rng"] = torch.get_rng_state()
    if Path(path).exists():
        tk.load_into(state, path)
        torch.set_rng_state(state["rng"])
        print(f"Resumed after step {state['step']}")

    with tk.BackgroundSaver() as saver:
        while state["step"] < steps:
            inputs = torch.randn(16, 8)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            state["step"] += 1
            if state["step"] % 10 == 0:
                state["rng"] = torch.get_rng_state()
                saver.save_tree(state, path)  # returns once it holds a copy
                print(f"Step {state['step']}: loss {loss.item():.4f}")
            after_step(state["step"])


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "run.safetensors")
