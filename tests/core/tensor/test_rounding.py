"""Casts, judged by a search of every value that the target type has."""

import numpy as np
import pytest
from support import DTYPES, W, assert_same, random_array

import tensorkeep as tk
from tensorkeep._core.header import dtypes
from tensorkeep._core.tensor.rounding import TILE, Cast

NARROW = [code for code in DTYPES if code.startswith(("BF", "F16", "F8", "F6_", "F4"))]
INTS = [code for code in DTYPES if code[0] in "UI"]


def cast(values, target, **options):
    key = "ints" if DTYPES[target].kind in "iu" else "floats"
    return tk.open({"w": values}).cast(**{key: DTYPES[target]}, where="w", **options)["w"]


def non_negative_values(code):
    """In the order of their bit patterns, so an even position is an even mantissa."""
    dtype = DTYPES[code]
    bits = dtypes.BY_CODE[code].bits - (code != "F8_E8M0")
    with np.errstate(all="ignore"):
        values = np.arange(1 << bits).astype(f"u{dtype.itemsize}").view(dtype).astype("f8")
    return values[np.isfinite(values)]


@pytest.mark.filterwarnings("ignore:A cast to float")
@pytest.mark.parametrize("source", ["f8", "f4"])
@pytest.mark.parametrize("code", NARROW)
def test_rounding_is_to_nearest_even(code, source):
    grid = non_negative_values(code)
    low, high = grid[:-1], grid[1:]
    middle = ((low + high) / 2).astype(source)
    # E8M0 has no mantissa: its significand is 1 below a tie and 2 above, so ties go up.
    even = high if code == "F8_E8M0" else np.where(np.arange(len(low)) % 2, high, low)
    cases = [
        (grid.astype(source), grid),
        (middle, even),
        (np.nextafter(middle, 0), low),
        (np.nextafter(middle, np.inf), high),
    ]
    for values, expected in cases:
        for sign in (1,) if code == "F8_E8M0" else (1, -1):
            assert np.array_equal(cast(sign * values, code).astype("f8"), sign * expected)


@pytest.mark.filterwarnings("ignore:A cast to float")
@pytest.mark.parametrize("code", NARROW)
def test_overflow_starts_where_rounding_leaves_the_type(code):
    grid = non_negative_values(code)
    top = grid[-1]
    edge = top * 1.5 if code == "F8_E8M0" else top + (top - grid[-2]) / 2
    assert float(cast(np.array([np.nextafter(edge, 0)]), code)[0]) == top
    if code == "F8_E4M3":
        assert float(cast(np.array([edge]), code)[0]) == top
    beyond = np.array([1.0, np.nextafter(edge, np.inf) if code == "F8_E4M3" else edge])
    with pytest.raises(ValueError, match=r"'w' holds.*saturate"):
        cast(beyond, code)
    assert cast(beyond, code, overflow="saturate").astype("f8").tolist() == [1, top]


@pytest.mark.filterwarnings("ignore:A cast to float")
@pytest.mark.parametrize("code", [*NARROW, "F32"])
def test_nan_and_infinity_survive_or_raise(code):
    nan, inf = np.array([np.nan, 1]), np.array([np.inf, 1])
    for overflow in ("error", "saturate"):
        if code.startswith(("F4", "F6")):
            with pytest.raises(ValueError, match="holds nan"):
                cast(nan, code, overflow=overflow)
        else:
            assert np.isnan(cast(nan, code, overflow=overflow).astype("f8")).tolist() == [
                True,
                False,
            ]
    if code in ("F32", "BF16", "F16", "F8_E5M2"):
        assert cast(-inf, code).astype("f8").tolist() == [-np.inf, -1]
    else:
        with pytest.raises(ValueError, match="holds inf"):
            cast(inf, code)
        assert float(cast(inf, code, overflow="saturate")[0]) == non_negative_values(code)[-1]


@pytest.mark.filterwarnings("ignore:A cast to float")
def test_e8m0_has_no_zero_and_no_sign():
    for value in (0.0, -1.0):
        with pytest.raises(ValueError, match="does not fit"):
            cast(np.array([value]), "F8_E8M0")


@pytest.mark.parametrize("source", INTS)
def test_integers_never_wrap(source):
    own = np.iinfo(DTYPES[source])
    for target in INTS:
        limits = np.iinfo(DTYPES[target])
        for value in (own.min, own.max, 100):
            values = np.array([value], DTYPES[source])
            clamped = min(max(value, limits.min), limits.max)
            assert cast(values, target, overflow="saturate").tolist() == [clamped]
            if clamped != value:
                with pytest.raises(ValueError, match=f"holds {value},"):
                    cast(values, target)


def test_the_fast_range_check_agrees_with_the_careful_one():
    rng = np.random.default_rng(0)
    floats = [*NARROW, "F32", "F64"]
    for _ in range(3000):
        source, target = rng.choice(floats if rng.random() < 0.8 else INTS, 2, replace=False)
        values = random_array(rng, source, (int(rng.integers(1, 4)),))
        converter = Cast(dtypes.BY_CODE[target], bool(rng.integers(2)), "w")
        results = []
        for convert in (converter.convert, converter.convert_carefully):
            out = np.empty(values.shape, DTYPES[target])
            try:
                with np.errstate(all="ignore"):
                    convert(values, out)
                    results.append(repr(out.astype("f8").tolist()))
            except ValueError as error:
                results.append(str(error))
        assert results[0] == results[1], (source, target, values)


@pytest.mark.parametrize("low", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_each_float32_at_the_edge_of_bfloat16_is_told_apart(low):
    """Alone among plain values, so that nothing else sends its tile the careful way."""
    for high in [sign | top for sign in (0, 0x8000) for top in range(0x7F7D, 0x8000)]:
        for position in range(3):
            values = np.ones(3, "f4")
            values.view("u4")[position] = high << 16 | low
            with np.errstate(all="ignore"):
                expected = values.astype(DTYPES["BF16"])
            if np.isfinite(values).all() and not np.isfinite(expected).all():
                with pytest.raises(ValueError, match="does not fit"):
                    cast(values, "BF16")
            else:
                assert cast(values, "BF16").tobytes() == expected.tobytes(), hex(high)


def test_bfloat16_from_memory_of_any_layout():
    values = np.random.default_rng(0).standard_normal(TILE + 1, "f4")
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "f4", offset=1)
    repeated = np.broadcast_to(values[0], 5)
    for part in (values, unaligned, repeated, values[::-1], values[::3], values[:1], values[:0]):
        assert_same(cast(part, "BF16"), part.astype(DTYPES["BF16"]))


@pytest.mark.filterwarnings("ignore:A cast to float")
def test_a_large_cast_equals_torchs(torch):
    values = np.random.default_rng(0).standard_normal(5_000_000, "f4")
    for code in ("BF16", "F16", "F8_E4M3", "F8_E5M2"):
        assert_same(
            cast(values, code), torch.from_numpy(values).to(getattr(torch, DTYPES[code].name))
        )


def test_a_cast_leaves_other_kinds_and_small_floats_alone():
    tensors = {code: np.ones(4, DTYPES[code]) for code in ("F32", "F8_E4M3", "I64", "BOOL", "C64")}
    checkpoint = tk.open(tensors)
    assert [i.code for i in checkpoint.cast("bfloat16").infos.values()] == [
        "BF16",
        "F8_E4M3",
        "I64",
        "BOOL",
        "C64",
    ]
    assert [i.code for i in checkpoint.cast("F16", ints="i1", where=".").infos.values()] == [
        "F16",
        "F16",
        "I8",
        "BOOL",
        "C64",
    ]
    for options in ({"floats": "int8"}, {"ints": "float16"}, {"floats": "f2", "overflow": "wrap"}):
        with pytest.raises(ValueError, match=r"can only|overflow"):
            tk.open({"w": W}).cast(**options)
    with pytest.raises(TypeError, match="bfloat16"):
        checkpoint.cast("bf61")
