import forge
import numpy as np
import oversized
import pytest
from support import W, assert_same, entry, file_of, linux_only

import tensorkeep as tk
from tensorkeep._core.header import limits


@linux_only
@pytest.mark.parametrize("case", oversized.CASES)
@pytest.mark.slow
def test_a_file_past_a_limit_is_refused_in_bounded_memory(case, path):
    message, _, peak = oversized.refusal(case, path)
    assert "limit" in message and str(path) in message
    assert peak < 600


@pytest.mark.slow
def test_a_million_tensors_open():
    entries = ",".join(
        f'"model.layers.{i}.w":{{"dtype":"U8","shape":[1,1,1,1],"data_offsets":[{i},{i + 1}]}}'
        for i in range(10**6)
    )
    # The leading space sends it down the plain path, which has the tighter limits.
    checkpoint = tk.open(oversized.framed(f" {{{entries}}}".encode(), bytes(10**6 - 1) + b"\7"))
    assert len(checkpoint) == 10**6 and checkpoint["model.layers.999999.w"].item() == 7


def test_one_range_under_many_shapes_counts_as_expansion():
    size = 1 << 20
    shapes = [
        [1] * (i // 21 % 10) + [1 << i % 21, size >> i % 21] + [1] * (i // 210) for i in range(1500)
    ]
    entries = {str(i): entry(0, size, "U8", shape) for i, shape in enumerate(shapes)}
    with pytest.raises(tk.FormatError, match="expand"):
        tk.open(file_of(entries, bytes(size)), repair=True)


def test_a_huge_memo_index_costs_nothing():
    assert tk.load_tree(forge.zip_file(forge.Raw(b"K\7r\xff\xff\xff\x7f"))) == 7


def test_keys_that_share_a_hash_are_refused():
    keys = [tuple(-1 - (n >> bit & 1) for bit in range(8)) for n in range(256)]
    with pytest.raises(tk.FormatError, match="keys with one hash"):
        tk.open(forge.zip_file(dict.fromkeys(keys, 0)))


def test_the_deepest_tree_round_trips_and_a_deeper_one_is_refused(path):
    tree = W
    for _ in range(limits.TREE_DEPTH):
        tree = {"a": tree}
    tk.save_tree(tree, path)
    assert_same(tk.flatten(tk.load_tree(path)), tk.flatten(tree))
    cycle = []
    cycle.append(cycle)
    for bad in ([tree], cycle):
        with pytest.raises(ValueError, match="limit of 100 levels"):
            tk.save_tree(bad, path)


def test_the_writer_refuses_what_the_reader_would(monkeypatch):
    base = np.zeros(1 << 20, "u1")
    with pytest.raises(ValueError, match="views add up"):
        tk.dumps({str(i): base[i:] for i in range(1500)}, dedup="views")
    monkeypatch.setattr(limits, "HEADER_BYTES", 100)
    with pytest.raises(ValueError, match="max_shard_size"):
        tk.dumps({"w" * 100: W})
