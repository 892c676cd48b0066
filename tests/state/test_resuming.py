"""Every optimizer and scheduler of torch, saved at a random step, against the unbroken run."""

import io
import random
from functools import partial

import pytest

import tensorkeep as tk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torch", "ignore:::lightning")]
STEPS = 8


def subclasses(module, base):
    found = {n: v for n, v in vars(module).items() if isinstance(v, type) and issubclass(v, base)}
    return {name: kind for name, kind in found.items() if kind is not base and name[0] != "_"}


class Halving:
    """A callable with state, which torch saves as its attributes."""

    def __init__(self):
        self.factors = (0.5, 0.9)

    def __call__(self, step):
        return self.factors[step % 2]


def schedulers(torch):
    module = torch.optim.lr_scheduler
    arguments = {
        "LambdaLR": [lambda step: 0.9**step],
        "MultiplicativeLR": [Halving()],
        "StepLR": [2],
        "MultiStepLR": [[2, 2, 3, 6]],
        "ConstantLR": [],
        "LinearLR": [],
        "ExponentialLR": [0.9],
        "PolynomialLR": [20],
        "CosineAnnealingLR": [9],
        "CosineAnnealingWarmRestarts": [2, 2],
        "ReduceLROnPlateau": ["max", 0.5, 1],
    }
    made = {n: lambda o, n=n: getattr(module, n)(o, *arguments[n]) for n in arguments}
    made["CyclicLR"] = lambda o: module.CyclicLR(o, 0.001, 0.01, 2, cycle_momentum=False)
    made["OneCycleLR"] = lambda o: module.OneCycleLR(o, 0.01, 30, cycle_momentum=False)
    made["SWALR"] = lambda o: torch.optim.swa_utils.SWALR(o, 0.005, 4)
    nesting = {
        "SequentialLR": lambda inner, o: module.SequentialLR(
            o, [module.LinearLR(o), inner(o)], [2]
        ),
        "ChainedScheduler": lambda inner, o: module.ChainedScheduler([made["StepLR"](o), inner(o)]),
    }
    assert subclasses(module, module.LRScheduler).keys() <= {*made, *nesting}
    for name in made.keys() - {"ReduceLROnPlateau"}:  # which torch refuses to nest
        made |= {f"{outer}({name})": partial(nest, made[name]) for outer, nest in nesting.items()}
    made["twice"] = partial(nesting["ChainedScheduler"], made["SequentialLR(MultiStepLR)"])
    return dict(sorted(made.items()))


def described(torch, node):
    """Values with their types, to any depth."""
    if isinstance(node, torch.Tensor):
        return type(node), node.dtype, node.shape, repr(node.tolist())
    if isinstance(node, dict):
        pairs = sorted(node.items(), key=lambda pair: repr(pair[0]))
        return type(node), [(repr(key), described(torch, value)) for key, value in pairs]
    if isinstance(node, (list, tuple)):
        return type(node), [described(torch, item) for item in node]
    if hasattr(node, "state_dict"):
        return type(node), described(torch, node.state_dict())
    return type(node), None if callable(node) else repr(node)


def build(torch, kind, schedule, dtype, seed):
    torch.manual_seed(seed)
    model = torch.nn.Embedding(6, 4, sparse=kind.__name__ == "SparseAdam", dtype=dtype)
    more = {"momentum": 0.9} if kind.__name__ in ("SGD", "RMSprop") else {}
    optimizer = kind(model.parameters(), lr=0.01, **more)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def advance(torch, state, steps):
    model, optimizer, scheduler = state.values()
    for step in steps:

        def loss(step=step):
            optimizer.zero_grad()
            (value := model(torch.tensor([step % 6, 1])).sub(0.3).square().sum()).backward()
            return value.detach()

        value = optimizer.step(loss)
        scheduler.step(*[float(value)] * ("Plateau" in type(scheduler).__name__))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_run_is_the_unbroken_one_with_the_same_types(torch, dtype):
    rng, count = random.Random(dtype), 0
    for kind in subclasses(torch.optim, torch.optim.Optimizer).values():
        for name, schedule in schedulers(torch).items():
            print(kind.__name__, name, at := rng.randrange(STEPS))
            whole, resumed = (
                build(torch, kind, schedule, getattr(torch, dtype), s) for s in (0, 1)
            )
            advance(torch, whole, range(at))
            tk.save_tree(whole, file := io.BytesIO())
            tk.load_into(resumed, file.getvalue())
            assert described(torch, resumed) == described(torch, whole)
            for state in (whole, resumed):
                advance(torch, state, range(at, STEPS))
            assert described(torch, resumed) == described(torch, whole)
            count += 1
    assert count > 600


def some_cases(torch, count):
    rng, every = random.Random(count), schedulers(torch)
    kinds = subclasses(torch.optim, torch.optim.Optimizer)
    names = ["twice", "SequentialLR(MultiStepLR)", *rng.sample(sorted(every), count - 2)]
    for name in [name for name in names if name != "ReduceLROnPlateau"]:
        kind, dtype = rng.choice(sorted(kinds)), rng.choice([torch.float32, torch.bfloat16])
        if kind in ("NAdam", "ASGD"):  # Lightning has torch load them, which rounds their scalars
            dtype = torch.float32
        yield kinds[kind], every[name], dtype, rng.randrange(1, STEPS)


def test_some_of_it_through_fabric(torch, lightning, path):
    from tensorkeep.lightning import TensorkeepIO

    fabric = lightning.Fabric(accelerator="cpu", plugins=[TensorkeepIO()])
    for *case, at in some_cases(torch, 30):
        whole, resumed = (build(torch, *case, seed) for seed in (0, 1))
        advance(torch, whole, range(at))
        fabric.save(path, whole)
        fabric.load(path, resumed)
        for state in (whole, resumed):
            advance(torch, state, range(at, STEPS))
        assert described(torch, resumed) == described(torch, whole)


def test_some_of_it_through_the_trainer(torch, lightning, path):
    from tensorkeep.lightning import TensorkeepIO

    class Net(lightning.LightningModule):
        def __init__(self, state):
            super().__init__()
            self.state, self.model = state, state["model"]

        def training_step(self, batch):
            return self.model(batch).sub(0.3).square().sum()

        def configure_optimizers(self):
            return [self.state["optimizer"]], [self.state["scheduler"]]

    def fit(state, epochs, resume=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, plugins=[TensorkeepIO()], enable_checkpointing=False, **quiet
        )
        trainer.fit(Net(state), torch.utils.data.DataLoader(torch.arange(6), 6), ckpt_path=resume)
        return trainer

    for *case, at in some_cases(torch, 12):
        fit(whole := build(torch, *case, 0), STEPS)
        fit(build(torch, *case, 0), at).save_checkpoint(path)
        fit(resumed := build(torch, *case, 1), STEPS, path)
        assert described(torch, resumed) == described(torch, whole)
