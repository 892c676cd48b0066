"""Fixtures for what is optional: other libraries, published models and sample files.

A test that lacks one skips, and those marked `slow` are left out unless `-k` asks for them.
TENSORKEEP_TESTS=all runs every test, and a skip is a failure unless it is for want of a GPU or of
another system. TENSORKEEP_TESTS=core does the same without the tests that use an absent library.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
# So that no client asks a cloud's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
SCOPE = os.environ.get("TENSORKEEP_TESTS")
LIBRARIES = {
    "reference": "safetensors.numpy",
    "reference_torch": "safetensors.torch",
    "torch": "torch",
    "transformers": "transformers",
    "hub": "huggingface_hub",
    "fsspec": "fsspec",
    "s3fs": "s3fs",
    "moto": "moto",
    "distributed": "distributed",
    "jax": "jax",
    "flax": "flax.linen",
    "keras": "keras",
    "omegaconf": "omegaconf",
    "tqdm": "tqdm",
    **{name: name for name in ("accelerate", "aiohttp", "dill", "gcsfs", "gguf", "h5py", "mypy")},
    **{name: name for name in ("auto_round", "bitsandbytes", "compressed_tensors", "diffusers")},
    **{name: name for name in ("adlfs", "boto3", "lightning", "peft", "requests")},
    "sentence_transformers": "sentence_transformers",
    "pyinstaller": "PyInstaller",
    "mlx": "mlx.core",
}
NEEDS = {"reference_torch": "torch", "framework": "tensorflow"}

for fixture_name, module_name in LIBRARIES.items():

    def library(module_name=module_name):
        return pytest.importorskip(module_name, exc_type=ImportError)

    globals()[f"{fixture_name}_fixture"] = pytest.fixture(scope="session", name=fixture_name)(
        library
    )


def pytest_collection_modifyitems(config, items):
    # These fork thousands of times, which takes far longer once torch and its like are loaded.
    items.sort(key=lambda item: not item.path.name.endswith("_faults.py"))
    if not SCOPE and not config.option.keyword:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if SCOPE == "core":
        absent = {
            name
            for name, module in (LIBRARIES | NEEDS).items()
            if not importlib.util.find_spec(module.partition(".")[0])
        }
        config.hook.pytest_deselected(items=[i for i in items if absent & set(i.fixturenames)])
        items[:] = [item for item in items if not absent & set(item.fixturenames)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    other_system = any(mark.args[0] for mark in item.iter_markers("skipif"))
    if SCOPE and report.skipped and not other_system and "gpu" not in report.keywords:
        report.outcome = "failed"
    return report


def pytest_report_teststatus(report):
    if report.skipped and not SCOPE:
        return "skipped", "", "SKIPPED"  # rows of "s" look like a broken install


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("skipped") and not SCOPE:
        terminalreporter.line("Skipped tests need torch or another extra, which is as expected.")


@pytest.fixture(scope="session")
def published(hub):
    """A function from a model's name to its downloaded folder."""

    def download(name):
        try:
            return Path(
                hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
            )
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return download


@pytest.fixture(scope="session")
def burn_samples():
    folder = Path(__file__).parents[2] / "shared" / "samples" / "burn"
    if not folder.is_dir():
        pytest.skip("the burn project's sample files are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def extras(adlfs):
    """The folder that .ci/extras fills."""
    folder = Path(sys.prefix, "extras")
    if not folder.is_dir():
        pytest.skip("run .ci/extras on this virtual environment")
    return folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def dest(tmp_path):
    """A name that suits a file and a folder alike."""
    return tmp_path / "model"


@pytest.fixture(params=[False, True], ids=["read whole", "mapped"])
def small_or_mapped(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("tensorkeep._core.storage.local_sources.SMALL_BYTES", 0)


@pytest.fixture(params=["view", "writable", "copy"])
def mode(request, monkeypatch):
    """Even a small file is mapped."""
    monkeypatch.setattr("tensorkeep._core.storage.local_sources.SMALL_BYTES", 0)
    return request.param


@pytest.fixture
def tiny_chunks(monkeypatch):
    """So that a tensor of a few dozen values takes many jobs, on several threads."""
    from support import shrink_chunks

    shrink_chunks(monkeypatch)
