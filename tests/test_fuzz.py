"""Quick, seeded runs of the fuzz targets, and the reference as the judge of mutated files."""

import random
import re
from collections import Counter

import pytest
from targets import TARGETS, framed, header_seeds, mutated

import tensorkeep as tk


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.filterwarnings("ignore:Left out of")
@pytest.mark.slow
def test_only_our_errors_come_out_of_a_parser(name):
    target, make_seeds = TARGETS[name]
    rng, seeds, outcomes = random.Random(1), make_seeds(), Counter()
    for _ in range(2500):
        try:
            target(mutated(rng, rng.choice(seeds)))
            outcomes["read"] += 1
        except tk.Error:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10


# The files that the reference opens and we refuse, as docs/format.md lists them.
STRICTER = (
    "is repeated|overflows the size of an array|is not described by a JSON object|unknown dtype {"
)


@pytest.mark.slow
def test_we_accept_and_refuse_what_the_reference_does(reference):
    from safetensors import SafetensorError, deserialize

    rng, outcomes = random.Random(2), Counter()
    seeds = [seed[1:] for seed in header_seeds()]
    for _ in range(60_000):
        text, data = rng.choice(seeds), rng.randbytes(48)
        file = (
            framed(mutated(rng, text), data)
            if rng.random() < 0.8
            else mutated(rng, framed(text, data))
        )
        try:
            expected = {
                n: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for n, t in deserialize(file)
            }
        except SafetensorError:
            expected = None
        try:
            ours = tk.open(file, format="safetensors")
        except tk.FormatError as error:
            assert expected is None or re.search(STRICTER, str(error)), file
            outcomes["both refuse" if expected is None else "we are stricter"] += 1
        else:
            assert {
                n: (i.code, i.shape, bytes(ours.raw(n))) for n, i in ours.infos.items()
            } == expected, file
            outcomes["both accept"] += 1
    print(dict(outcomes))
    assert min(outcomes["both accept"], outcomes["both refuse"]) > 3000
