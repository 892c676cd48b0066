"""Fuzz one parser with atheris: python fuzz/run.py TARGET [libFuzzer options]"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorkeep"]):
    import tensorkeep as tk
    import tensorkeep._core.reader.distributed
    import tensorkeep._core.reader.npy
    import tensorkeep._core.reader.pytorch

from targets import TARGETS


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    target, seeds = TARGETS[sys.argv[1]]
    corpus = Path(__file__).parent / "corpus" / sys.argv[1]
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data):
        with suppress(tk.Error):
            target(data)

    # Under atheris, and not without it, the JSON targets grow by up to 2 GiB in ten minutes.
    limits = [
        "-max_total_time=600",
        "-timeout=10",
        "-rss_limit_mb=6000",
        "-malloc_limit_mb=600",
        "-max_len=4096",
    ]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *limits, *sys.argv[2:]], attempt
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
