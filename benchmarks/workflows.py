"""The races against other tools: from a store, in training, and in changing a model."""

from pathlib import Path

from cases import BIG, TORCH, Case

SERVED = f"""
import subprocess, sys, urllib.request
server = subprocess.Popen(
    [sys.executable, {str(Path(__file__).with_name("server.py"))!r}, os.path.dirname(path)],
    stdin=subprocess.PIPE, stdout=subprocess.PIPE,
)
host = f"http://127.0.0.1:{{int(server.stdout.readline())}}"
names = [f"remote/{{os.path.basename(file)}}" for file in files()]
url = f"{{host}}/remote/model.safetensors.index.json"

def download():
    shards = (reference.load(urllib.request.urlopen(f"{{host}}/{{n}}").read()) for n in names)
    return {{name: value for shard in shards for name, value in shard.items()}}
"""
S3 = """
os.environ.update(
    AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=host, RUNAI_STREAMER_S3_ENDPOINT=host,
    RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
)
from runai_model_streamer import SafetensorsStreamer

def streamed():
    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://{name}" for name in names])
        return {name: tensor.clone() for name, tensor in streamer.get_tensors()}
"""
MODULE = f"""{TORCH}
import torch.distributed.checkpoint as dcp, warnings
warnings.simplefilter("ignore")
model = torch.nn.Module()
model.layer = torch.nn.ModuleList(torch.nn.Linear(1024, 1024, bias=False) for _ in range(256))
state, saver = model.state_dict(), tk.BackgroundSaver()
"""
# Two ranks each save half of the rows of every tensor.
RANKS = f"""{TORCH}
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(bool(child := os.fork()))
dist.init_process_group("gloo", f"file://{{path}}.meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
halves = {{f"layer.{{i}}.weight": torch.full((2048, 4096), i + 0.5) for i in range(16)}}
state = {{name: DTensor.from_local(half, mesh, [Shard(0)]) for name, half in halves.items()}}
dcp.save(state, storage_writer=dcp.%s)
dist.destroy_process_group()
os.waitpid(child, 0) if child else os._exit(0)
"""
CONSOLIDATE = f"""{TORCH}
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

def consolidate():
    os.mkdir(out)
    consolidate_safetensors_files(path, out, {{f"layer.{{i}}.weight": 1 for i in range(16)}}, 2)
"""
FP8 = """
random = np.random.default_rng(0)
codes = random.standard_normal((4096, 4096), "f4").astype(ml_dtypes.float8_e4m3fn)
tensors = {f"layer.{i}.weight": codes.copy() for i in range(16)}
tensors |= {f"{name}_scale_inv": random.random((32, 32), "f4") for name in tensors}
tk.save(tensors, path)
"""
DEQUANTIZE = f"""{TORCH}
from compressed_tensors.quantization import QuantizationArgs, dequantize
args = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=[128, 128])
config = {{"quantization_config": {{"quant_method": "fp8", "weight_block_size": [128, 128]}}}}

def judged():
    state = reference_torch.load_file(path)
    return {{
        name: dequantize(codes, state[f"{{name}}_scale_inv"], args=args).bfloat16()
        for name, codes in state.items() if name.endswith("weight")
    }}
"""
PEFT = f"""{TORCH}
import huggingface_hub, peft, transformers
base = huggingface_hub.snapshot_download(
    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"]
)
transformers.logging.disable_progress_bar()
pretrained = lambda: transformers.AutoModelForCausalLM.from_pretrained(base)
"""
ADAPTER = """
config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(pretrained(), config).save_pretrained(path, save_embedding_layers=False)
"""
AVERAGE = f"""{TORCH}
def averaged():
    a, b, c = map(reference_torch.load_file, files())
    return {{name: (a[name] + b[name] + c[name]) / 3 for name in a}}
"""
# 256 MiB of bf16 weights. One unit is added to, or taken from, 1% of their values.
STEP = """
random, old, new = np.random.default_rng(0), {}, {}
for i in range(32):
    name = f"layer.{i}.weight"
    old[name] = (random.standard_normal((2048, 2048), "f4") * 0.02).astype(ml_dtypes.bfloat16)
    new[name] = old[name].copy()
    places = random.choice(2048 * 2048, 2048 * 2048 // 100, replace=False)
    new[name].view("i2").reshape(-1)[places] += random.choice([-1, 1], places.size).astype("i2")
os.mkdir(path)
tk.save(old, f"{path}/old.safetensors")
tk.save(new, f"{path}/new.safetensors")
tk.save_delta(new, f"{path}/delta.safetensors", base=old)
"""
DELTA = f"""{TORCH}
new, old = (tk.load(file, framework="torch", mode="copy") for file in files()[1:])

def sparse():
    parts = {{}}
    for name, value in new.items():
        places = (value != old[name]).view(-1).nonzero().view(-1)
        parts |= {{f"{{name}}.places": places.int(), f"{{name}}.values": value.view(-1)[places]}}
    reference_torch.save_file(parts, out)
"""
# The usual cuts for tensor parallelism.
THIRD = """
url = f"{host}/model"
axes = {"embed_tokens|(q|k|v|gate|up)_proj": 0, "(o|down)_proj": 1}
"""
EIGHT = f"""{TORCH}
os.mkdir(path)
for rank in range(8):
    shapes = {{"up": (512, 4096), "down": (4096, 512)}}
    state = {{f"{{i}}.{{n}}": torch.full(shapes[n], rank + 0.5) for i in range(16) for n in shapes}}
    torch.save(state, f"{{path}}/consolidated.0{{rank}}.pth")
"""
JOIN = f"""{TORCH}
parts, axes = sorted(glob.glob(f"{{path}}/*.pth")), {{"up": 0, "down": 1}}

def by_torch():
    ranks = [torch.load(part) for part in parts]
    whole = {{n: torch.cat([r[n] for r in ranks], axes[n.split(".")[1]]) for n in ranks[0]}}
    reference_torch.save_file(whole, out)
"""
BF16 = """
rng = np.random.default_rng(0)
weight = (rng.standard_normal((4096, 4096), "f4") / 50).astype("bfloat16")
tk.save({f"{i}.weight": weight for i in range(16)}, path, dedup="none")
"""
QUANTIZE = f"""{TORCH}
import json, sys
sys.path.append({str(Path(__file__).parents[1] / "tests")!r})
from sweep_quantized import by_compressed_tensors

def quantized(scheme):
    return tk.open(path).adapt(tk.adapters.quantize(scheme, where="weight"))

config = json.loads(quantized(scheme).metadata["quantization_config"])

def theirs():
    weights = reference_torch.load_file(path).items()
    found = {{n: by_compressed_tensors(weight, config) for n, weight in weights}}
    tensors = {{f"{{n}}{{k[6:]}}": t.contiguous() for n in found for k, t in found[n].items()}}
    reference_torch.save_file(tensors, out)
"""
DATA = {
    "eight": EIGHT,
    "bf16": BF16,
    "step": STEP,
    "remote": BIG.replace("256", "64") + "tk.save(tensors, path, max_shard_size='64MiB')",
    "distcp": RANKS % "FileSystemWriter(path)",
    "ranks": RANKS % "HuggingFaceStorageWriter(path, save_distributed=True)",
    "fp8": FP8,
    "adapter": PEFT + ADAPTER,
    "three": BIG + "os.mkdir(path)\nfor i in range(3): tk.save(tensors, f'{path}/{i}.safetensors')",
}
CONVERT = "tk.save(tk.open(path), out)"
HELD, ASYNC = "saver.save(state, out)", "dcp.async_save(state, checkpoint_id=out)"

CASES = {
    "http-load": Case(
        "Load 256 MiB in 4 shards by HTTP",
        "download, numpy loader",
        "remote",
        "tk.load(url)",
        "download()",
        setup=SERVED,
        most_rounds=2,
    ),
    "http-convert": Case(
        "Convert them to a local file",
        "download, numpy loader and writer",
        "remote",
        "tk.save(tk.open(url), out)",
        "reference.save_file(download(), out)",
        setup=SERVED,
        most_rounds=2,
    ),
    "s3-load": Case(
        "Load them from S3 into torch",
        "runai-model-streamer",
        "remote",
        "tk.load('s3://remote/model.safetensors.index.json', framework='torch')",
        "streamed()",
        setup=SERVED + S3,
    ),
    "partition": Case(
        "One rank's third of SmolLM2-135M, by HTTP",
        "our load of it all",
        "model",
        "tk.load(tk.open(url).partition(1, 3, axes))",
        "tk.load(url)",
        setup=SERVED + THIRD,
    ),
    "load-into": Case(
        "Fill a live 1 GiB module",
        "`load_model`",
        "big",
        "tk.load_into(model, path)",
        "reference_torch.load_model(model, path)",
        setup=MODULE,
    ),
    "background": Case(
        "Background save of 1 GiB: caller held up",
        "`async_save`",
        "none",
        HELD,
        ASYNC,
        setup=MODULE,
    ),
    "background-written": Case(
        "Background save of 1 GiB: until it returns",
        "`async_save`",
        "none",
        f"{HELD}.result()",
        f"{ASYNC}.result()",
        setup=MODULE,
    ),
    "background-durable": Case(
        "Background save of 1 GiB: until it is synced",
        "`async_save`",
        "none",
        "saver.save(state, out, durable=True).result()",
        f"{ASYNC}.result()",
        setup=MODULE,
    ),
    "delta-make": Case(
        "Make a delta of 256 MiB",
        "torch's `!=`, `nonzero`, torch writer",
        "step",
        "tk.save_delta(new, out, base=old)",
        "sparse()",
        setup=DELTA,
    ),
    "delta-http": Case(
        "Apply it to live tensors, by HTTP",
        "our `load_into` of it all",
        "step",
        "tk.apply_delta(old, f'{host}/step/delta.safetensors')",
        "tk.load_into(new, f'{host}/step/new.safetensors')",
        setup=SERVED + DELTA,
    ),
    "delta-local": Case(
        "Apply it from a local file",
        "our `load_into` of it all",
        "step",
        "tk.apply_delta(old, f'{path}/delta.safetensors')",
        "tk.load_into(new, f'{path}/new.safetensors')",
        setup=DELTA,
    ),
    "distcp": Case(
        "Consolidate 1 GiB of .distcp",
        "`dcp_to_torch_save`",
        "distcp",
        CONVERT,
        "dcp_to_torch_save(path, out)",
        setup=CONSOLIDATE,
    ),
    "unpartition": Case(
        "Join 2 GiB from 8 ranks (checked, against not)",
        "`torch.load`, `torch.cat`",
        "eight",
        "tk.save(tk.unpartition(*parts, axes=axes), out)",
        "by_torch()",
        setup=JOIN,
    ),
    **{
        f"quantize-{scheme}": Case(
            f"Quantise 512 MiB of bf16 to {scheme}",
            "compressed-tensors",
            "bf16",
            "tk.save(quantized(scheme), out)",
            "theirs()",
            setup=f"scheme = {scheme!r}\n{QUANTIZE}",
            most_rounds=3,
        )
        for scheme in ("fp8", "fp8-block", "int4", "mxfp4", "nvfp4")
    },
    "ranks": Case(
        "Consolidate 1 GiB of rank files",
        "torch's consolidation",
        "ranks",
        CONVERT,
        "consolidate()",
        setup=CONSOLIDATE,
    ),
    "fp8": Case(
        "Dequantise 256 MiB of block FP8 to bf16",
        "compressed-tensors",
        "fp8",
        "tk.save(tk.open(path).dequantize(config=config), out)",
        "reference_torch.save_file(judged(), out)",
        setup=DEQUANTIZE,
    ),
    "lora": Case(
        "Merge a LoRA into SmolLM2-135M",
        "peft",
        "adapter",
        "tk.save(tk.open(base).adapt(tk.adapters.lora(path)), out)",
        "peft.PeftModel.from_pretrained(pretrained(), path).merge_and_unload()"
        ".save_pretrained(out)",
        setup=PEFT,
    ),
    "average": Case(
        "Average three 1 GiB models",
        "torch",
        "three",
        "tk.save(tk.combine(lambda a, b, c: (a + b + c) / 3, *files()), out)",
        "reference_torch.save_file(averaged(), out)",
        setup=AVERAGE,
    ),
}
