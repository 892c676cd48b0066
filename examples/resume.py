"""Train a small torch model, saving in the background. Kill it at any time, and run it again."""

import signal
import sys

import torch

import tensorkeep as tk

BATCH = 16


def batches(dataset, done):
    """Shuffled batches without end, starting after the first `done`."""
    while True:
        epoch, skip = divmod(done, len(dataset) // BATCH)
        rng = torch.Generator().manual_seed(epoch)  # so the loader leaves the global one alone
        order = torch.randperm(len(dataset), generator=rng)[: len(dataset) // BATCH * BATCH]
        rest = order.view(-1, BATCH)[skip:].tolist()
        yield from torch.utils.data.DataLoader(
            dataset, batch_sampler=rest, num_workers=2, generator=rng
        )
        done += len(rest)


def train(folder, steps=40, after_step=lambda step: None):
    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(points := torch.randn(200, 8), points.sum(1, True))
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(), torch.nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    state = {"model": model, "optim": optimizer, "scheduler": scheduler, "rng": tk.RandomState()}
    with tk.CheckpointManager(folder, keep=2, stop_on=[signal.SIGTERM]) as manager:
        done = manager.load_into(state) or 0
        data = batches(dataset, done)
        for step in range(done + 1, steps + 1):
            inputs, targets = next(data)
            loss = (model(inputs) - targets).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            stop = manager.should_stop()
            if stop or step % 10 == 0:
                manager.save(step, state)  # returns once it holds a copy
                print(f"Step {step}: loss {loss.item():.4f}")
            if stop:
                break
            after_step(step)


if __name__ == "__main__":
    train(sys.argv[1] if sys.argv[1:] else "run")
