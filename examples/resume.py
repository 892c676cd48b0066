"""Train a small torch model, saving in the background. Kill it at any time, and run it again."""

import sys

import torch

import tensorkeep as tk


def train(folder, steps=40, after_step=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(), torch.nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    state = {"model": model, "optim": optimizer, "scheduler": scheduler, "rng": tk.RandomState()}
    with tk.CheckpointManager(folder, keep=2) as manager:
        done = manager.load_into(state) or 0
        for step in range(done + 1, steps + 1):
            inputs = torch.randn(16, 8)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % 10 == 0:
                manager.save(step, state)  # returns once it holds a copy
                print(f"Step {step}: loss {loss.item():.4f}")
            after_step(step)


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "run")
