import json
import random
from dataclasses import replace

import numpy as np
import pytest
from support import DTYPES, W, assert_same, entry, file_of
from targets import mutated

import tensorkeep as tk
from tensorkeep._core.header import codec, compact

ENTRY = '"dtype":"F32","shape":[2,3],"data_offsets":[0,24]'


def with_shape(text):
    return f'{{"w":{{"dtype":"F32","shape":{text},"data_offsets":[0,24]}}}}'


def with_field(text):
    return f'{{"w":{{{ENTRY},"x":{text}}}}}'


NOT_TEXT = f'{{"__metadata__":{{"a":1}},"w":{{{ENTRY}}}}}'
ONLY_METADATA = f'{{"__metadata__":{{{ENTRY}}}}}'
REFUSED_BY_BOTH = [
    *map(
        with_shape,
        ["[NaN]", "[Infinity]", "[6.0]", "[6e0]", "[true,6]", "[-0]", "[-6]", "[06]", "6"],
    ),
    *map(with_shape, [f"[{2**64}]", f"[{'9' * 5000}]", "[7]", "[[6]]", "null", '["6"]']),
    *map(with_field, ["NaN", "-Infinity", "1e999", "9" * 400, '"\\ud800"', "[" * 126 + "]" * 126]),
    '{"w":{"dtype":"F32","shape":[6],"data_offsets":[-0,24]}}',
    '{"w":{"dtype":"F32","shape":[6],"data_offsets":[false,24]}}',
    '{"w":{"dtype":"F32","shape":[6],"data_offsets":[24,0]}}',
    '{"w":{"dtype":"F32","shape":[6],"data_offsets":[0,24,24]}}',
    '{"w":{"dtype":"f32","shape":[6],"data_offsets":[0,24]}}',
    '{"w":{"dtype":"F4","shape":[47],"data_offsets":[0,24]}}',
    '{"w":{"dtype":"F32","shape":[6]}}',
    f'{{"\\udc00":{{{ENTRY}}}}}',
    f'{{"a\tb":{{{ENTRY}}}}}',
    f'{{"w":{{"dtype":"F32",{ENTRY}}}}}',
    NOT_TEXT,
    f'{{"__metadata__":{{"a":"\\ud800"}},"w":{{{ENTRY}}}}}',
    f'{{"__metadata__":[],"w":{{{ENTRY}}}}}',
    f'{{"__metadata__":{{}},"__metadata__":{{}},"w":{{{ENTRY}}}}}',
    ONLY_METADATA,
    f'{{"w":{{{ENTRY}}}{{"e":{{"dtype":"U8","shape":[0],"data_offsets":[24,24]}}}}',
    f'{{"w":{{{ENTRY}}}}}x',
    f'{{"w":{{{ENTRY}}}}}'.encode("utf-8-sig"),
    f'{{"w":{{{ENTRY}}}}}'.encode("utf-16-le"),
    b'{"\xff":{' + ENTRY.encode() + b"}}",
    "[]",
    "",
]
ACCEPTED = [
    f' \n{{"w":{{{ENTRY}}}}}\t\n\r ',
    f'{{"__metadata__":null,"w":{{{ENTRY}}}}}',
    f'{{"w":{{{ENTRY}}},"__metadata__":{{}}}}',
    f'{{"\\u0077":{{{ENTRY}}}}}',
    '{"w":{"data_offsets":[0,24],"shape":[2,3],"dtype":"F32"}}',
    *map(
        with_field,
        ["1.5", "-0", "9" * 30, '"\\ud83d\\ude00"', "[" * 125 + "]" * 125, '"' + "[" * 200 + '"'],
    ),
    with_field('"\\\\","y":"\\"' + "{" * 200 + '"'),
    f'{{"w":{{{ENTRY}}}}}'.ljust(640),  # the file then begins 80 02, like a pickle
    f'{{"w":{{{ENTRY}}}}}'.ljust(123),  # like JSON
    f'{{"w":{{{ENTRY}}}}}'.ljust(60),  # like HTML
]


@pytest.mark.parametrize("text", REFUSED_BY_BOTH, ids=range(len(REFUSED_BY_BOTH)))
@pytest.mark.parametrize("strict", [True, False])
def test_a_bad_header_is_refused_by_path(text, strict, path):
    path.write_bytes(file_of(text, W.tobytes()))
    if not strict and text in (NOT_TEXT, ONLY_METADATA):
        assert_same(tk.load(path, repair=True), {"w": W} if text == NOT_TEXT else {})
        return
    if not strict and text == REFUSED_BY_BOTH[25]:
        with pytest.warns(tk.TensorkeepWarning, match="unknown dtypes"):
            assert not tk.open(path, repair=True)
        return
    with pytest.raises(tk.FormatError, match=path.name):
        tk.open(path, repair=not strict)


@pytest.mark.parametrize("text", ACCEPTED, ids=range(len(ACCEPTED)))
def test_an_odd_but_valid_header_is_read(text):
    assert_same(tk.loads(file_of(text, W.tobytes())), {"w": W})


def test_the_reference_agrees_with_both_tables(reference):
    from safetensors import SafetensorError

    for text in ACCEPTED:
        assert_same(reference.load(file_of(text, W.tobytes())), {"w": W})
    for text in REFUSED_BY_BOTH:
        with pytest.raises(SafetensorError):
            reference.load(file_of(text, W.tobytes()))


def test_a_repeated_name_is_refused():
    with pytest.raises(tk.FormatError, match="'w' is repeated"):
        tk.loads(file_of(f'{{"w":{{{ENTRY}}},"w":{{{ENTRY}}}}}', W.tobytes()))


@pytest.mark.parametrize("shape", [[1] * 65, [0, 2**63], [0, 2**40, 2**40]])
def test_a_shape_that_numpy_cannot_hold_is_our_error(shape):
    size = 0 if 0 in shape else 4
    with pytest.raises(tk.FormatError, match="'w' has"):
        tk.loads(file_of({"w": entry(0, size, shape=shape)}, bytes(size)))


def test_entries_in_any_order_come_in_file_order():
    entries = {"b": entry(24, 28, shape=()), "": entry(24, 24, shape=(0, 2)), "w": entry()}
    arrays = tk.loads(file_of(entries, W.tobytes() + np.float32(7).tobytes()))
    assert list(arrays) == ["w", "", "b"]
    assert_same(arrays, {"w": W, "": np.zeros((0, 2), "f4"), "b": np.array(7, "f4")})


@pytest.mark.parametrize(
    "second", [entry(4, 28), entry(8, 12, shape=(1,)), entry(8, 8, shape=(0,))]
)
def test_a_partial_overlap_is_never_read(second):
    with pytest.raises(tk.FormatError, match="'w' and 'v' overlap"):
        tk.loads(file_of({"w": entry(), "v": second}, bytes(28)), repair=True)


def test_a_gap_needs_repair():
    data = file_of({"w": entry(8, 32)}, bytes(8) + W.tobytes())
    with pytest.raises(tk.FormatError, match=r"gap of 8 unused bytes before 'w'.*repair=True"):
        tk.loads(data)
    assert_same(tk.loads(data, repair=True), {"w": W})


def test_one_range_under_two_shapes_is_read_as_each():
    data = file_of({"w": entry(), "flat": entry(shape=(6,))}, W.tobytes())
    assert_same(tk.loads(data, repair=True), {"w": W, "flat": W.reshape(6)})


def test_a_tie_is_found_past_another_shape_on_its_range():
    data = file_of({"w": entry(), "flat": entry(shape=(6,)), "again": entry()}, W.tobytes())
    assert tk.open(data, repair=True).aliases == {"again": "w"}


def comparable(columns):
    return replace(columns, specs=list(map(str, columns.specs)))


def random_header(rng):
    entries, cursor = {}, 0
    if rng.random() < 0.5:
        entries["__metadata__"] = {
            rng.choice('ab"é\n'): rng.choice(["", '},"', "\\"]) for _ in "ab"
        }
    for i in range(rng.randrange(1, 5)):
        code, shape = (
            rng.choice(["F32", "U8", "BF16"]),
            [rng.randrange(4) for _ in range(rng.randrange(3))],
        )
        end = cursor + int(np.prod(shape)) * DTYPES[code].itemsize
        entries[f"{rng.choice(['a', 'é', ']}', ','])}{i}"] = entry(cursor, end, code, shape)
        cursor = end
    return json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode(), cursor


def test_the_fast_parser_and_check_agree_with_the_plain_ones():
    rng, recognised = random.Random(0), 0
    for _ in range(8000):
        text, size = random_header(rng)
        assert compact.parse_compact(text) is not None
        text = mutated(rng, text)
        fast = compact.parse_compact(text, piece=rng.choice([1, 60, 1000]))
        if fast is None:
            continue
        recognised += 1
        fast, plain = codec.HeaderColumns(*fast, 8 + len(text), {}), codec.parse_json(text, "f")
        assert comparable(fast) == comparable(plain)
        start = 8 + len(text)
        try:
            expected = comparable(codec.arrange(plain, start + size, "f", True))
        except tk.FormatError:
            with pytest.raises(tk.FormatError):
                codec.decode(text, start + size, "f")
        else:
            assert comparable(codec.decode(text, start + size, "f")) == expected
    assert recognised > 200
