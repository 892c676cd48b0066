"""The whole path for a model that is changed: we publish it, and transformers loads that.

`python tests/sweep_changes.py` makes every change to every architecture, and prints the counts. The
judge is the live model. There a dropped layer is passed over and a repeated one runs twice, so no
config is involved. A refusal is followed as its message says, and must then come out right.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import peft
import sweep
import torch
import transformers

import tensorkeep as tk

DEPTHS = """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers depth
    decoder_layers"""
SIZES = sweep.SIZES | dict.fromkeys(DEPTHS.split(), 4)
SIZES |= {"sliding_window": 3, "attention_chunk_size": 3, "local_attention": 2, "window_size": 3}
SIZES |= {"_sliding_window_pattern": 2, "sliding_window_pattern": 2, "no_rope_layer_interval": 2}
MORE = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    "qwen2_moe": {"mlp_only_layers": [1]},
    "qwen3_moe": {"mlp_only_layers": [0, 3]},
    "llama4_text": {"interleave_moe_layer_step": 2},
}
KINDS = {n: k for n, k in sweep.KINDS.items() if n not in ("swin", "convnext", "resnet")}
# These ten were first run when the checks were finished.
KINDS |= dict.fromkeys(["cohere2", "exaone4", "olmo3", "gpt_neo", "ernie4_5_moe"], "CausalLM")
KINDS |= {"dots1": "CausalLM", "codegen": "CausalLM", "camembert": "MaskedLM"}
KINDS |= {"blenderbot": "Seq2SeqLM", "deit": "ImageClassification"}
MORE["dots1"] = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
MORE["gpt_neo"] = {"attention_types": [[["global", "local"], 2]]}
MORE["gpt_neo"]["attention_layers"] = ["global", "local"] * 2
ORDERS = {"first": [1, 2, 3], "middle": [0, 2, 3], "last": [0, 1, 2], "repeated": [0, 1, 1, 2, 3]}
CHANGES = [*ORDERS, "tokens", "padded tokens", "head", "two adapters", "compiled", "ddp", "peft"]


class Trial:
    def __init__(self, name, folder):
        self.kind = self.input_kind = KINDS[name]
        self.base, self.folder, self.files = folder.parent / "base", folder, []
        self.model = self.loaded()

    def loaded(self, **options):
        torch.manual_seed(1)
        return sweep.auto(self.kind).from_pretrained(self.base, **options)

    def layers(self, order):
        lists = [m for m in self.model.modules() if type(m) is torch.nn.ModuleList and len(m) == 4]
        used = []
        hooks = [m[0].register_forward_hook(lambda *_, m=m: used.append(m)) for m in lists]
        sweep.outputs(self.model, self.kind)
        for hook in hooks:
            hook.remove()
        stack, source = used[-1], tk.open(self.base)
        sample = min(stack[0].parameters(), key=lambda p: p.numel()).detach().numpy()
        name = next(name for name, value in source.items() if value.tobytes() == sample.tobytes())
        path = name.partition(".0.")[0]

        def rerun(layer, arguments, options, result):
            hidden = arguments[0] if arguments else options.pop("hidden_states")
            for _ in range(order.count(list(stack).index(layer))):
                hidden = layer.forward(hidden, *arguments[1:], **options)
                hidden = hidden[0] if isinstance(hidden, (tuple, list)) else hidden
            return (hidden, *result[1:]) if isinstance(result, (tuple, list)) else hidden

        for layer in stack:
            layer.register_forward_hook(rerun, with_kwargs=True)
        for module in self.model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config.use_cache = False
        at = f"^{re.escape(path)}\\.{{}}\\.".format
        parts = [source.select(at(i)).rename((at(i), f"{path}.{n}.")) for n, i in enumerate(order)]
        return tk.merge(source.select(exclude=at(r"\d+")), *parts)

    def adapter(self, name, model, **options):
        paths = [
            p for p, m in model.named_modules() if type(m).__name__.endswith(("Linear", "Conv1D"))
        ]
        targets = [
            path
            for path in paths
            if re.search(r"\.\d+\.", path) and "proj" * ("mamba" in path) in path
        ]
        targets = [
            path for path in targets if not re.search("router|gate$|mixer.(?!in_proj)", path)
        ]
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets[-3:], **options)
        model = peft.get_peft_model(model, config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(self.folder / name, save_embedding_layers=False)
        self.files.append(self.folder / name)
        return model

    def step(self, model):
        with tk.CheckpointManager(self.folder / "run", durable=False) as manager:
            manager.save(1, {"model": model, "rng": tk.RandomState()})
        return tk.open(manager.path(1), root="model")

    def changed(self, change):
        """What to publish, or None if this does not apply. `model` is then the live one."""
        has_text = self.kind in ("CausalLM", "MaskedLM", "Seq2SeqLM", "ImageTextToText")
        if change in ORDERS:
            return self.layers(ORDERS[change])
        if change.endswith("tokens"):
            if not has_text:
                return None
            padding = 16 if change == "padded tokens" else None
            self.model.resize_token_embeddings(67, padding, mean_resizing=False)
            self.model.save_pretrained(self.folder / "resized")
            return tk.open(self.folder / "resized")
        if change == "head":
            options = {"num_labels": 3, "ignore_mismatched_sizes": True}
            self.kind = "SequenceClassification" if has_text else self.kind
            if type(self.model.config) not in sweep.auto(self.kind)._model_mapping:
                return None
            self.model = self.loaded(**options)
            return self.step(self.model)
        if change == "two adapters":
            self.model = self.adapter("b", self.adapter("a", self.model).merge_and_unload())
            return tk.open(self.base).adapt(*map(tk.adapters.lora, self.files))
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter += 0.02 * torch.randn_like(parameter)
        if change == "peft":
            self.model = self.adapter("a", self.model)
            return self.step(self.model)
        if change == "compiled":
            return self.step(torch.compile(self.model, backend="eager"))
        return self.step(torch.nn.parallel.DistributedDataParallel(self.model))

    def outcome(self, tensors, expected, config=None):
        out = self.folder / "out"
        try:
            tk.save_pretrained(tensors, out, files_from=[self.base, *self.files], config=config)
        except ValueError as error:
            return "refused", str(error)
        try:
            model, report = sweep.auto(self.kind).from_pretrained(out, output_loading_info=True)
            found = sweep.outputs(model, self.input_kind)
        except Exception as error:
            return "unloadable", repr(error)
        is_right = found.shape == expected.shape and torch.allclose(found, expected, 1e-3, 1e-4)
        is_right &= model.config.architectures[0].endswith(type(model).__name__)
        return "right" if is_right and not report["missing_keys"] else "wrong", str(report)

    def advised(self, change, message):
        """The config that a refusal asks for, or None where it says to keep the layers' places."""
        if "Set architectures" in message:
            return {"architectures": [type(self.model).__name__]}
        if "'moe_layer_start_index'" in message:
            return {"moe_layer_start_index": 0}
        if "out_features must be" in message:
            return {"out_features": None, "out_indices": None}
        if "'attention_types'" in message or "config.attention_types" in message:
            kinds = self.model.config.attention_layers
            return {"attention_types": [[[kinds[i] for i in ORDERS[change]], 1]]}
        return None


def trial(name, change, folder):
    try:
        case = Trial(name, folder)
        if (tensors := case.changed(change)) is None:
            return None
        expected = sweep.outputs(case.model, case.input_kind)
    except Exception as error:  # peft or transformers cannot make this
        return "not made", repr(error)
    outcome, detail = case.outcome(tensors, expected)
    if outcome == "refused" and (config := case.advised(change, detail)):
        outcome, detail = case.outcome(tensors, expected, config)
        return "right as advised" if outcome == "right" else f"{outcome} as advised", detail
    if outcome == "refused" and "keep that kind of layer in that place" in detail:
        return "no config can say it", detail
    return outcome, detail


def trials(name, folder, changes=CHANGES):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sweep.save_base(name, folder / "base", SIZES, KINDS[name], **MORE.get(name, {}))
            found = {change: trial(name, change, folder / change) for change in changes}
    finally:
        torch.distributed.destroy_process_group()
    return {change: result for change, result in found.items() if result}


if __name__ == "__main__":
    counts = Counter()
    for name in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            results = trials(name, Path(folder))
        for change, (outcome, detail) in results.items():
            counts[outcome] += 1
            if not outcome.startswith("right"):
                print(f"{name}, {change}: {outcome}. {detail[:420]}", flush=True)
    print(*[f"{count} {outcome}" for outcome, count in counts.most_common()], sep="\n")
    sys.exit(not counts.keys() <= {"right", "right as advised", "no config can say it", "not made"})
