"""Race tensorkeep against its peers, and print the tables of docs/benchmarks.md."""

import argparse
import compileall
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median, quantiles

import cases
import workflows
from cases import MANY, PRELUDE, SAVE_OURS
from timing import measure, paced, run_python

import tensorkeep

CASES, DATA = cases.CASES | workflows.CASES, cases.DATA | workflows.DATA
MOST_SPREAD = 0.5  # a case that spreads more is run again, and then gets no ratio
ATTEMPTS = 3
IMPORT = """
import time, numpy, ml_dtypes
start = time.perf_counter()
import tensorkeep
imported = time.perf_counter()
tensorkeep.load
print(imported - start, time.perf_counter() - imported)
"""


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return "0"


def spread(times):
    """Half the distance between the quartiles, as a share of the median."""
    ordered = sorted(times)
    quarter = len(ordered) // 4
    return (ordered[-1 - quarter] - ordered[quarter]) / 2 / median(times)


def summary(times):
    return f"{duration(median(times))} ±{spread(times):.0%}"


def made(folder, name, code):
    path = folder / name
    if not path.exists():
        run_python(f"import sys; path = sys.argv[1]\n{PRELUDE}\n{code}", path)
        os.sync()
    return path


def race(case, folder, rounds):
    path = made(folder, case.data, DATA[case.data])
    rounds = min(rounds, case.most_rounds)
    sides = [case.ours, case.theirs, case.floor or "None"]
    for _ in range(ATTEMPTS):
        results = measure(PRELUDE + case.setup, sides, path, rounds, case.cold, case.repeat)
        times, peaks = zip(*results, strict=True)
        if is_steady := max(spread(times[0]), spread(times[1])) <= MOST_SPREAD:
            break
    ratio = median(times[1]) / median(times[0]) if is_steady else None
    memory = f"{median(peaks[0]):.0f} / {median(peaks[1]):.0f}"
    cells = [
        case.title,
        case.against,
        summary(times[0]),
        summary(times[1]),
        duration(median(times[2])) if case.floor else "",
        f"**{ratio:.2f}**" if ratio else "Too noisy",
        memory,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def compare(case, folder, rounds, sources):
    """Our side alone, on two versions of the source. Their two processes take turns."""
    path, times = made(folder, case.data, DATA[case.data]), [[], []]
    job = PRELUDE + case.setup, case.ours, path, case.cold, case.repeat
    with paced(*job, sources[0]) as old, paced(*job, sources[1]) as new:
        for turn in range(min(rounds, case.most_rounds)):
            for side in (turn % 2, 1 - turn % 2):
                times[side].append((old, new)[side]())
    # The machine's speed drifts, so each round is compared with its neighbour.
    low, ratio, high = quantiles([b / a for a, b in zip(*times, strict=True)], method="inclusive")
    cells = [case.title, *map(summary, times), f"{ratio:.2f} ({low:.2f} to {high:.2f})"]
    print(f"| {' | '.join(cells)} |", flush=True)


def against(commit, names, folder, rounds):
    root = Path(__file__).parents[1]
    subprocess.run(
        ["git", "-C", root, "archive", "-o", folder / "old.tar", commit, "src"], check=True
    )
    subprocess.run(["tar", "-xf", "old.tar"], cwd=folder, check=True)
    sources = [folder / "src", shutil.copytree(root / "src", folder / "new")]
    print(f"| Work | {commit} | Now | Times as long, and its quartiles |\n|---|--:|--:|--:|")
    done = set()
    for case in [CASES[name] for name in names if name in CASES]:
        work = case.data, case.ours, case.cold, case.setup
        if work not in done:  # some have several peers
            done.add(work)
            compare(case, folder, rounds, sources)


def scaling(folder):
    print("\n| Tensors | Open and list, each | Load, each | Save, each |\n|--:|--:|--:|--:|")
    for count in (10_000, 100_000, 1_000_000):
        path = made(folder, f"many-{count}", MANY % count + "tk.save(tensors, path)")
        work = [("", "list(tk.open(path))"), ("", "tk.load(path)"), (MANY % count, SAVE_OURS)]
        times = [median(measure(PRELUDE + setup, [line], path, 3)[0][0]) for setup, line in work]
        print(f"| {count:,} | {' | '.join(duration(t / count) for t in times)} |", flush=True)


def import_time():
    compileall.compile_dir(Path(tensorkeep.__file__).parent, quiet=1)  # as pip does
    runs = [map(float, run_python(IMPORT).split()) for _ in range(41)]
    package, reader = map(summary, zip(*runs, strict=True))
    print(f"\n`import tensorkeep`, after numpy and ml_dtypes: {package}, and the reader {reader}")


def chart(ratios, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "0", "font.size": 9, "svg.fonttype": "none"})
    labels = [f"{CASES[n].title}, vs {CASES[n].against}".replace("`", "") for n in ratios]
    figure, axes = plt.subplots(figsize=(11, 0.25 * len(ratios) + 0.9), layout="constrained")
    colours = ["#3b82c4" if ratio >= 1 else "#c4543b" for ratio in ratios.values()]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set(
        xlim=(min(0.5, *ratios.values()) / 1.4, max(ratios.values()) * 1.5),
        ylim=(len(ratios) - 0.4, -0.6),
    )
    axes.set_xlabel("times faster")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(CASES)}, scaling, import")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--folder", help="where to put about 15 GiB of files")
    parser.add_argument("--chart", help="write an SVG chart here")
    parser.add_argument("--against", metavar="COMMIT", help="race that commit, and not the peers")
    args = parser.parse_args()
    names = args.names or [*CASES, "scaling", "import"]
    if args.against:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            return against(args.against, names, Path(folder), args.rounds)
    print("| Work | Against | Ours | Theirs | Floor | Times faster | Peak MiB, ours / theirs |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ratios = {
            name: race(CASES[name], Path(folder), args.rounds)
            for name in names
            if name not in ("scaling", "import")
        }
        if "scaling" in names:
            scaling(Path(folder))
    if "import" in names:
        import_time()
    if args.chart:
        chart({name: ratio for name, ratio in ratios.items() if ratio}, args.chart)


if __name__ == "__main__":
    main()
