"""Mutation testing: plant one wrong edit at a time, and list those that the tests let through.

cosmic-ray makes the edits. Each is tried on a copy of src/, in a fork of this process, which has
imported torch and the other slow libraries once. It needs POSIX, cosmic-ray and
.ci/requirements.txt.
"""

import argparse
import ast
import difflib
import gc
import importlib
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

ROOT = Path(__file__).resolve().parents[1]
TRANSFER = """core/tensor/test_schedule.py core/tensor/test_transfer.py core/tensor/test_cost.py
    core/tensor/test_user_code.py core/writer/test_lazy.py edit/test_diff_merge_verify.py"""
UPDATE = "edit/test_update.py core/writer/test_option_pairs.py"
# Source files, and the tests that should notice an edit to them.
TARGETS = {
    "_core/tensor/transfer/*.py": TRANSFER,
    "_edit/update.py _edit/overwrite.py": UPDATE,
    "_runs/background.py": "runs/test_background.py",
    "_core/storage/remote/http.py": "core/storage/test_http.py",
    "_models/lora/*.py": "models/test_lora.py",
    "_core/quantized/schemes.py _core/quantized/dequantize.py": "core/quantized",
}
# Tests that take long and add little here.
LEFT_OUT = """published real_model loads_as_it_is streams long_chains documented hub framework gcs
    reads_ahead share_a_position forked grows with_save with_dumps with_writer with_background
    with_threads with_processes"""
LIBRARIES = """torch transformers.modeling_utils peft diffusers.models.unets bitsandbytes
    compressed_tensors.compressors auto_round fsspec aiohttp safetensors.numpy"""
SECONDS = 60


def candidates(path):
    """For each place in a file, the (operator, occurrence) pairs that edit it.

    Annotations are left out, and so is the wording of what is raised.
    """
    code = path.read_text()
    spans = [
        ((own.lineno, own.col_offset), (own.end_lineno, own.end_col_offset))
        for node in ast.walk(ast.parse(code))
        for own in [getattr(node, field, None) for field in ("annotation", "returns", "exc")]
        if own
    ]
    nodes, places = list(ast_nodes(get_ast(code))), {}
    for name in sorted(plugins.operator_names()):
        if not plugins.get_operator(name).arguments():
            operator = plugins.get_operator(name)()
            found = [start for node in nodes for start, _ in operator.mutation_positions(node)]
            for occurrence, start in enumerate(found):
                if not any(low <= start < high for low, high in spans):
                    places.setdefault(start, []).append((name, occurrence))
    return [places[start] for start in sorted(places)]


def passes(source, tests, scratch):
    """Whether the tests pass on the package in `source`. One that hangs has failed."""
    child = os.fork()
    if not child:
        os.setsid()
        signal.alarm(SECONDS)
        log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.path.insert(0, os.environ.setdefault("PYTHONPATH", str(source)))
        arguments = [str(ROOT / "tests" / name) for name in tests.split()]
        arguments += ["-xq", "--tb=line", "-pno:cacheprovider", f"--basetemp={scratch / 'tests'}"]
        os._exit(
            pytest.main(
                [*arguments, "-m", "not slow", "-k", f"not ({' or '.join(LEFT_OUT.split())})"]
            )
        )
    return os.waitpid(child, 0)[1] == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the edits to try")
    args = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)
    for name in LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    rng, package = random.Random(args.seed), ROOT / "src" / "tensorkeep"
    edits = [
        (path.relative_to(package), tests, *rng.choice(place))
        for patterns, tests in TARGETS.items()
        for pattern in patterns.split()
        for path in sorted(package.glob(pattern))
        for place in candidates(path)
    ]
    sample, counts, checked = rng.sample(edits, args.sample), Counter(), set()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        copy = shutil.copytree(package, scratch / "src" / "tensorkeep")
        for number, (path, tests, operator, occurrence) in enumerate(sample):
            if args.only and number not in args.only:
                continue
            if tests not in checked and not passes(copy.parent, tests, scratch):
                sys.exit(f"The tests fail with no edit:\n{(scratch / 'log').read_text()}")
            checked.add(tests)
            code = (package / path).read_text()
            edited = mutate_code(code, plugins.get_operator(operator)(), occurrence)
            shutil.rmtree((copy / path).parent / "__pycache__", ignore_errors=True)
            (copy / path).write_text(edited)
            survived = passes(copy.parent, tests, scratch)
            (copy / path).write_text(code)
            shutil.rmtree((copy / path).parent / "__pycache__", ignore_errors=True)
            counts["survived" if survived else "caught"] += 1
            if survived:
                change = difflib.unified_diff(code.splitlines(), edited.splitlines(), n=0)
                print(f"{number}: {path}", *list(change)[2:], sep="\n", flush=True)
            print(dict(counts), end="\r", file=sys.stderr)
    print(f"Of {len(edits):,} places: {dict(counts)}")


if __name__ == "__main__":
    main()
