import numpy as np
import pytest
from support import DTYPES, WHOLE_BYTE, W, assert_same, header_of, random_array, random_view

import tensorkeep as tk
from tensorkeep._core.writer import intake


def aliases(tensors, **options):
    return dict(tk.open(tk.dumps(tensors, **options)).aliases)


def random_family(rng, codes):
    bases = [
        random_array(rng, rng.choice(codes), rng.integers(1, 6, rng.integers(1, 4))) for _ in "ab"
    ]
    arrays = [base for base in bases if rng.random() < 0.8] or bases[:1]
    for _ in range(rng.integers(6)):
        parent = (bases + arrays)[rng.integers(len(bases) + len(arrays))]
        arrays.append(parent if rng.random() < 0.3 else random_view(rng, parent))
    return {f"t{i}": arrays[i] for i in rng.permutation(len(arrays))}


def test_ties_share_memory_and_survive_load_then_save(path, mode):
    result = tk.save({"z.embed": W, "other": W.copy(), "a.head": W[:]}, path)
    assert result.aliases == {"a.head": "z.embed"}
    arrays = tk.load(path, mode=mode)
    assert list(arrays) == ["other", "z.embed", "a.head"]
    assert np.shares_memory(arrays["a.head"], arrays["z.embed"])
    assert tk.dumps(arrays) == tk.dumps(tk.open(path, mode=mode)) == path.read_bytes()
    assert "a.head" in header_of(tk.dumps(arrays, dedup="none"))


def test_views_share_memory_and_survive_load_then_save(path, mode):
    view = W.T[::-1]
    tk.save({"view": view, "w": W, "tied": view, "flat": W.reshape(6)}, path, dedup="views")
    assert list(header_of(path.read_bytes())) == ["__metadata__", "w"]
    for arrays in (tk.load(path, mode=mode), tk.load(tk.open(path, mode=mode).select())):
        assert all(np.shares_memory(array, arrays["w"]) for array in arrays.values())
        assert tk.dumps(arrays, dedup="views") == path.read_bytes()


def test_only_the_same_view_is_a_tie():
    square, fp8 = np.ones((2, 2)), np.zeros(4, DTYPES["F8_E4M3"])
    distinct = {"a": square, "t": square.T, "i": square.view("i8"), "swapped": square.view(">f8")}
    distinct |= {"p": fp8, "q": fp8.view(DTYPES["F8_E4M3FNUZ"]), "e": W[:0], "f": W[:0]}
    assert aliases(distinct) == {}
    assert aliases({"a": W[:1], "b": W[::5]}) == {"b": "a"}


def test_a_broadcast_and_a_view_of_a_strided_base_are_written_in_full():
    big = np.arange(24).reshape(4, 6)
    assert aliases({"w": W, "b": np.broadcast_to(W[0], (2, 3))}, dedup="views") == {}
    assert aliases({"t": big.T, "row": big[1]}, dedup="views") == {}


@pytest.mark.parametrize("dedup", ["tied", "views", "none"])
def test_random_aliasing_round_trips_with_the_reference_as_judge(dedup, reference):
    from safetensors import deserialize

    rng, found = np.random.default_rng(0), 0
    for _ in range(400):
        tensors = random_family(rng, WHOLE_BYTE)
        data = tk.dumps(tensors, dedup=dedup)
        checkpoint = tk.open(data, mode=str(rng.choice(["view", "copy"])))
        assert_same(checkpoint, tensors)
        assert_same(tk.load(checkpoint), tensors)
        assert_same(tk.loads(tk.dumps(checkpoint, dedup="none")), tensors)
        stored = {name: bytes(tensor["data"]) for name, tensor in deserialize(data)}
        assert stored == {n: a.tobytes() for n, a in tensors.items() if n not in checkpoint.aliases}
        found += len(checkpoint.aliases)
    assert found == 0 if dedup == "none" else found > 200


def test_views_of_packed_tensors_round_trip(mode):
    base = random_array(np.random.default_rng(0), "F6_E2M3", (4, 5))
    tensors = {"base": base, "column": base[::-1, 3], "part": base.reshape(-1)[1:9]}
    checkpoint = tk.open(tk.dumps(tensors, dedup="views"), mode=mode)
    assert len(checkpoint.aliases) == 2
    assert_same(checkpoint, tensors)
    assert tk.dumps(checkpoint, dedup="none") == tk.dumps(tensors)


def test_the_fast_tie_search_agrees_with_the_plain_one():
    rng, taken = np.random.default_rng(1), 0
    for _ in range(500):
        batch = intake.take_in(random_family(rng, ["F32"]))
        if batch.surely_untied():
            taken += 1
            assert len(
                {k for k, s in zip(batch.keys_by_row(), batch.columns.specs, strict=True) if s.size}
            ) == sum(bool(s.size) for s in batch.columns.specs)
    assert 30 < taken < 470


def test_ties_follow_identity_through_transforms():
    checkpoint = tk.open(tk.dumps({"a": W, "b": W, "c": W}))
    assert aliases(checkpoint.rename(("a", "z")).cast("float16")) == {"b": "z", "c": "z"}
    assert aliases(checkpoint.select(exclude="a")) == {"c": "b"}
    assert aliases(checkpoint.cast("float16", where="a")) == {"c": "b"}
    assert aliases(checkpoint.transpose("b|c").map(np.abs)) == {"c": "b"}
    arrays = tk.load(checkpoint.cast("float16"))
    assert np.shares_memory(arrays["a"], arrays["c"])


def test_torch_ties_respect_the_conj_bit(torch):
    z = torch.tensor([1j, 2])
    assert aliases({"a": z, "b": z.detach(), "c": z.conj(), "d": z.conj(), "n": z.numpy()}) == {
        "b": "a",
        "d": "c",
        "n": "a",
    }
