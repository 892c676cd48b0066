import json
import random

import pytest
from targets import mutated

import tensorkeep as tk
from tensorkeep._core.header import index


def random_index(rng):
    names = [
        rng.choice(["a", "b.0", ": ", ",", "}", "x", ""]) + rng.choice(["", "1"]) for _ in "abcde"
    ]
    weight_map = {name: rng.choice(["x", "y", "x1", ",", "d/x"]) for name in names}
    fields = rng.choice([{}, {"metadata": {"total_size": 1}}, {"metadata": {"weight_map": {}}}])
    text = json.dumps(fields | {"weight_map": weight_map}, indent=rng.choice([2, 4]))
    return text.replace("\n", rng.choice(["\n", "\r\n"])).encode(), fields


def as_sets(listing):
    return {file: sorted(names) for file, names in listing.items()}


def test_the_fast_parser_agrees_with_the_plain_one():
    rng, recognised = random.Random(0), 0
    for _ in range(8000):
        data, fields = random_index(rng)
        if "weight_map" not in fields.get("metadata", ()):
            assert index.parse_runs(data) == index.parse_json(data, "i")
        data = mutated(rng, data)
        if fast := index.parse_runs(data):
            recognised += 1
            assert as_sets(fast) == as_sets(index.parse_json(data, "i"))
    assert recognised > 200


def test_a_run_of_any_length_is_read_whole():
    weight_map = {f"t{i:04d}": "a" if i % 700 else "b" for i in range(2000)}
    listing = index.parse_runs(index.encode(weight_map, {}))
    assert {name: file for file, names in listing.items() for name in names} == weight_map


@pytest.mark.parametrize("file", ["x", "y"])
def test_a_name_that_is_listed_twice_is_refused(file):
    data = index.encode({"a": "x", "b": "x", "c": file}, {}).replace(b'"c"', b'"a"')
    with pytest.raises(tk.FormatError, match="'a' is repeated"):
        index.decode(data, "i")
