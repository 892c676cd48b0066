import numpy as np
import pytest
from support import DTYPES, PACKED, assert_same, random_array

import tensorkeep as tk


@pytest.mark.parametrize("code", PACKED)
def test_values_are_packed_lowest_bit_first(code, mode):
    array = random_array(np.random.default_rng(0), code, (4, 5))
    bits = PACKED[code]
    number = sum(int(value) << bits * i for i, value in enumerate(array.view("u1").flat))
    packed = number.to_bytes(20 * bits // 8, "little")
    data = tk.dumps({"w": array})
    assert data.endswith(packed)
    checkpoint = tk.open(data, mode=mode)
    assert (bytes(checkpoint.raw("w")), checkpoint.infos["w"].nbytes) == (packed, len(packed))
    assert_same(checkpoint["w"], array)
    assert_same(checkpoint.sliced("w")[1:, 1::2], array[1:, 1::2])
    assert tk.dumps(checkpoint) == data


def test_f4_has_element_zero_in_the_low_nibble():
    assert tk.dumps({"w": np.array([0.5, -6], DTYPES["F4"])}).endswith(b"\xf1")


@pytest.mark.parametrize("code", PACKED)
def test_stray_high_bits_keep_the_value_that_numpy_shows(code):
    array = np.arange(256, dtype="u1").view(DTYPES[code])
    assert_same(tk.loads(tk.dumps({"w": array}))["w"].astype("f4"), array.astype("f4"))


def test_a_tensor_that_ends_within_a_byte_is_refused():
    with pytest.raises(ValueError, match=r"'w'.*12 bits"):
        tk.dumps({"w": np.zeros(3, DTYPES["F4"])})


def test_torch_pairs_match_the_reference(torch, reference_torch):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    assert tk.dumps({"w": pairs}) == reference_torch.save({"w": pairs})
    assert_same(tk.load({"w": pairs}), tk.loads(tk.dumps({"w": pairs})))
