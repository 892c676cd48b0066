"""A pickle's opcodes, run so that nothing happens.

No name is looked up, nothing is called, and nothing is hashed: a call becomes a `Call` that says
what was asked for, and a dict stays a list of its keys and values. `pickle.Unpickler` cannot be
made this safe, even with `find_class` overridden.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any

from ...errors import FormatError
from ...header import limits


class Global:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name  # "module.attribute"


class Persistent:
    """A reference to something outside the pickle."""

    __slots__ = ("id",)

    def __init__(self, id: Any) -> None:
        self.id = id


class Span:
    """Bytes that were passed over, and are still in the pickle's source."""

    __slots__ = ("offset", "size")

    def __init__(self, offset: int, size: int) -> None:
        self.offset = offset
        self.size = size


class Call:
    """`function(*args)`, and what was then done to the result. Dicts and sets are calls too."""

    __slots__ = ("args", "elements", "function", "items", "state")

    def __init__(self, function: Any, args: Any = ()) -> None:
        if type(args) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        self.function = function
        self.args: tuple[Any, ...] = args
        self.state: Any = None
        self.items: Any = ()  # key, value, key, value, ...
        self.elements: Any = ()

    @property
    def name(self) -> str:
        return self.function.name if type(self.function) is Global else "object"


DICT, SET = Global("builtins.dict"), Global("builtins.set")
_BOOLS = {"00": False, "01": True}
_NAME_BYTES = 1024
_WINDOW = 1 << 16


class Unpickler:
    """Reads pickles one after another, through `read(offset, size)`. The limits span them all."""

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        size: int,
        label: str,
        steps: int = limits.PICKLE_STEPS,
    ) -> None:
        self.persistents: list[Persistent] = []
        self._read = read
        self._size = size
        self._label = label
        self._limit = self.steps = steps  # `steps` is what is left
        self._most_bytes = max(limits.PICKLE_BYTES, 2 * steps)
        self._passed_over = 0
        self._data = b""  # a window on the bytes, which begins at `_base`
        self._base = self._at = 0
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []

    @property
    def position(self) -> int:
        return self._base + self._at

    def load(self) -> Any:
        try:
            return self._run()
        except FormatError:
            raise
        except (LookupError, ValueError, struct.error) as error:
            problem = error if type(error) is ValueError else "it is cut short or inconsistent"
            raise FormatError(
                f"{self._label} is damaged: its pickle stops making sense near byte "
                f"{self.position:,} ({problem}). Download or save it again."
            ) from None

    def _run(self) -> Any:
        """The commonest opcodes are inline, since a call costs more than they do."""
        self._stack, self._marks = [], []
        memo: dict[int, Any] = {}
        steps, stack, data, at, table = self.steps, self._stack, self._data, self._at, _OPCODES
        safe = len(data) - 9
        # Python 3.11 optimises a running function only at an unconditional jump back.
        while True:
            if steps < 0:
                raise self._past(f"{self._limit:,} steps")
            if at > safe:
                self._at = at
                self._look_ahead(9)
                data, at, safe = self._data, self._at, len(self._data) - 9
            opcode = data[at]
            if opcode == 0x94:  # MEMOIZE, which follows every object from protocol 4 on
                memo[len(memo)] = stack[-1]
                at += 1
                steps -= 1
                continue
            if opcode == 0x68:  # BINGET
                stack.append(memo[data[at + 1]])
                at += 2
                steps -= 1
                continue
            kind, width, unpack, action, cost = table[opcode]
            steps -= cost
            if width:
                operand = data[at + 1] if width == 1 else unpack(data, at + 1)[0]
            at += width + 1
            if kind == _PUT:
                memo[operand] = stack[-1]
            elif kind == _GET:
                stack.append(memo[operand])
            elif kind == _VALUE:
                stack.append(operand if width else action)
            elif kind == _COUNTED and at + operand <= safe:
                stack.append(action(data[at : at + operand]))
                at += operand
            else:
                self._at = at
                if kind == _ACTION:
                    action(self)
                    stack = self._stack
                    continue
                if kind == _STOP:
                    self.steps = steps
                    return stack.pop()
                if kind == _COUNTED and action is bytes and operand >= _WINDOW:
                    stack.append(self._pass_over(operand))
                elif kind == _COUNTED:
                    stack.append(action(self._bytes(operand)))
                elif kind == _TEXT_MEMO:
                    action(self, memo)
                else:
                    action(self, operand if width else data[at - 1])
                stack, data, at, safe = self._stack, self._data, self._at, len(self._data) - 9

    def _past(self, limit: str) -> FormatError:
        return FormatError(
            f"{self._label} has a pickle past the limit of {limit}. If you trust the file, load it "
            "with torch and save the weights alone."
        )

    def _look_ahead(self, count: int) -> None:
        """Have the next `count` bytes in the window, or as many as there are."""
        end = self._base + len(self._data)
        if self._at + count > len(self._data) and end < self._size:
            if self.position - self._passed_over + count > self._most_bytes:
                raise self._past(f"{self._most_bytes:,} bytes")
            more = self._read(end, min(self._size - end, count + _WINDOW))
            self._data, self._base, self._at = self._data[self._at :] + more, self.position, 0

    def _bytes(self, count: int) -> bytes:
        if self.position + count > self._size:
            raise ValueError("it is cut short")
        self._look_ahead(count)
        self._at += count
        return self._data[self._at - count : self._at]

    def _pass_over(self, count: int) -> Span:
        span = Span(self.position, count)
        if span.offset + count > self._size:
            raise ValueError("it is cut short")
        self._data, self._base, self._at = b"", span.offset + count, 0
        self._passed_over += count
        return span

    def _long_line(self) -> bytes:
        searched = 0
        while (end := self._data.find(b"\n", self._at + searched)) < 0:
            searched = len(self._data) - self._at
            if self.position + searched >= self._size:
                raise ValueError("it is cut short")
            self._look_ahead(2 * searched + 1)
        return self._bytes(end + 1 - self._at)[:-1]

    def _line(self) -> str:
        self._look_ahead(_NAME_BYTES)
        end = self._data.find(b"\n", self._at, self._at + _NAME_BYTES)
        if end < 0:
            raise ValueError("a name has no end")
        return _old_text(self._bytes(end + 1 - self._at)[:-1])

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _take(self, count: int) -> list[Any]:
        values = self._stack[-count:]
        if len(values) < count:
            raise IndexError
        del self._stack[-count:]
        return values

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _since_mark(self) -> list[Any]:
        values, self._stack = self._stack, self._marks.pop()
        return values

    def _tuple(self) -> None:
        values, self._stack = self._stack, self._marks.pop()
        self._stack.append(tuple(values))

    def _pair(self) -> None:
        second = self._stack.pop()
        self._stack[-1] = self._stack[-1], second

    def _call(self, function: Any, args: Any = ()) -> None:
        self._stack.append(Call(function, args))

    def _reduce(self) -> None:
        stack = self._stack
        args = stack.pop()
        function = stack[-1]
        plain = _PLAINLY.get(function.name) if type(function) is Global else None
        stack[-1] = (plain and plain(args)) or Call(function, args)

    def _global(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 256:
            raise ValueError("a global's name is not a short string")
        self._stack.append(Global(f"{'builtins' if module == '__builtin__' else module}.{name}"))

    def _persistent(self) -> None:
        self._stack[-1] = Persistent(self._stack[-1])
        self.persistents.append(self._stack[-1])

    def _object(self) -> Call:
        target = self._stack[-1]
        if type(target) is not Call:
            raise ValueError("it changes something that is not an object")
        return target

    def _extend(self, values: list[Any]) -> None:
        if type(self._stack[-1]) is list:
            self._stack[-1] += values
        else:
            target = self._object()
            target.elements = target.elements or []
            target.elements += values

    def _set_items(self, values: list[Any]) -> None:
        if len(values) % 2:
            raise ValueError("a key has no value")
        target = self._object()
        target.items = target.items or []
        target.items += values

    def _build(self) -> None:
        state = self._stack.pop()
        self._object().state = state

    def _filled(self, function: Global, fill: Callable[[list[Any]], None]) -> None:
        values = self._since_mark()
        self._call(function)
        fill(values)

    def _unknown(self, opcode: int) -> None:
        raise ValueError(f"{bytes([opcode])!r} is not an opcode that a checkpoint uses")


def _reconstructed(args: Any) -> Call | None:
    """How protocols 0 and 1 make an instance."""
    match args:
        case (cls, Global(), value):
            instance = Call(cls)
            instance.items = value.items if type(value) is Call else ()
            instance.elements = value if type(value) is list else ()
            return instance
    return None


def _dill_array(args: Any) -> Call | None:
    match args:
        case (Global() as function, tuple(arguments), state, *_):
            array = Call(function, arguments)
            array.state = state
            return array
    return None


def _dill_name(args: Any) -> Global | None:
    match args:
        case (str(name),) if len(name) < 256:
            return Global(f"builtins.{name}")
        case (Call(name="dill._dill._import_module", args=(str(module), *_)), str(name)):
            return Global(f"{module[:128]}.{name[:128]}")
    return None


# Roundabout ways to say what a pickle can say plainly.
_PLAINLY: dict[str, Callable[[Any], Any]] = {
    "copy_reg._reconstructor": _reconstructed,
    "copyreg._reconstructor": _reconstructed,
    "dill._dill._create_array": _dill_array,
    "dill._dill._load_type": _dill_name,
    "dill._dill._get_attr": _dill_name,
}


def _escaped(line: bytes) -> str:
    """A quoted string of Python 2. Any escape that it did not write is refused."""
    if not re.fullmatch(
        rb"(?:x[0-9a-f]{2}|[\\'\"nrt])*", b"".join(set(re.findall(rb"\\(x..|.|$)", line[1:-1])))
    ):
        raise ValueError("a string has an unknown escape")
    return _old_text(line[1:-1].decode("unicode_escape").encode("latin1"))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_text(data: bytes) -> str:
    """A string of Python 2. If it is an array's bytes, encoding it this way restores them."""
    return data.decode("utf-8", "surrogateescape")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# _ACTION works on the stack alone. _READING also takes its operand, and may read further.
_PUT, _GET, _VALUE, _COUNTED, _ACTION, _READING, _TEXT_MEMO, _STOP = range(8)

# Opcode, kind, the struct code of its operand, what to do, and its cost in steps.
_ROWS: list[tuple[bytes, int, str, Any, int]] = [
    (b".", _STOP, "", None, 1),
    (b"\x80", _ACTION, "B", lambda u: None, 2),  # PROTO
    (b"\x95", _ACTION, "<Q", lambda u: None, 2),  # FRAME
    (b"\x98", _ACTION, "", lambda u: None, 2),  # READONLY_BUFFER
    # The stack and the memo.
    (b"(", _ACTION, "", Unpickler._mark, 2),
    (b"0", _ACTION, "", lambda u: u._stack.pop() if u._stack else u._since_mark(), 2),
    (b"1", _ACTION, "", Unpickler._since_mark, 2),
    (b"2", _ACTION, "", lambda u: u._push(u._stack[-1]), 2),
    (b"q", _PUT, "B", None, 1),
    (b"r", _PUT, "<I", None, 1),
    (b"j", _GET, "<I", None, 1),
    # Values.
    (b"N", _VALUE, "", None, 1),
    (b"\x88", _VALUE, "", True, 1),
    (b"\x89", _VALUE, "", False, 1),
    (b")", _VALUE, "", (), 1),
    (b"K", _VALUE, "B", None, 1),
    (b"M", _VALUE, "<H", None, 1),
    (b"J", _VALUE, "<i", None, 1),
    (b"G", _VALUE, ">d", None, 1),
    (b"\x8c", _COUNTED, "B", _text, 3),
    (b"X", _COUNTED, "<I", _text, 3),
    (b"\x8d", _COUNTED, "<Q", _text, 3),
    (b"C", _COUNTED, "B", bytes, 2),
    (b"B", _COUNTED, "<I", bytes, 2),
    (b"\x8e", _COUNTED, "<Q", bytes, 2),
    (b"\x96", _COUNTED, "<Q", bytes, 2),
    (b"U", _COUNTED, "B", _old_text, 3),
    (b"T", _COUNTED, "<I", _old_text, 3),
    (b"\x8a", _COUNTED, "B", _integer, 3),
    (b"\x8b", _COUNTED, "<I", _integer, 3),
    # As text, before protocol 2.
    (
        b"I",
        _READING,
        "",
        lambda u, _: u._push(_BOOLS[t] if (t := u._line()) in _BOOLS else int(t)),
        16,
    ),
    (b"L", _READING, "", lambda u, _: u._push(int(u._line().removesuffix("L"))), 16),
    (b"F", _READING, "", lambda u, _: u._push(float(u._line())), 16),
    (b"S", _READING, "", lambda u, _: u._push(_escaped(u._long_line())), 32),
    (b"V", _READING, "", lambda u, _: u._push(u._long_line().decode("raw_unicode_escape")), 16),
    (b"p", _TEXT_MEMO, "", lambda u, memo: memo.update({int(u._line()[:9]): u._stack[-1]}), 16),
    (b"g", _TEXT_MEMO, "", lambda u, memo: u._push(memo[int(u._line()[:9])]), 16),
    # Containers.
    (b"\x85", _ACTION, "", lambda u: u._stack.append((u._stack.pop(),)), 2),
    (b"\x86", _ACTION, "", Unpickler._pair, 3),
    (b"\x87", _ACTION, "", lambda u: u._push(tuple(u._take(3))), 3),
    (b"t", _ACTION, "", Unpickler._tuple, 2),
    (b"]", _ACTION, "", lambda u: u._stack.append([]), 3),
    (b"l", _ACTION, "", lambda u: u._push(u._since_mark()), 3),
    (b"a", _ACTION, "", lambda u: u._extend(u._take(1)), 4),
    (b"e", _ACTION, "", lambda u: u._extend(u._since_mark()), 3),
    (b"}", _ACTION, "", lambda u: u._stack.append(Call(DICT)), 5),
    (b"d", _ACTION, "", lambda u: u._filled(DICT, u._set_items), 8),
    (b"s", _ACTION, "", lambda u: u._set_items(u._take(2)), 4),
    (b"u", _ACTION, "", lambda u: u._set_items(u._since_mark()), 3),
    (b"\x8f", _ACTION, "", lambda u: u._call(SET), 5),
    (b"\x90", _ACTION, "", lambda u: u._extend(u._since_mark()), 3),
    (b"\x91", _ACTION, "", lambda u: u._filled(SET, u._extend), 8),
    # Objects.
    (b"c", _READING, "", lambda u, _: u._global(u._line(), u._line()), 20),
    (b"\x93", _ACTION, "", lambda u: u._global(*u._take(2)), 8),
    *[
        (op, _READING, code, lambda u, number: u._global("extension", str(number)), 10)
        for op, code in [(b"\x82", "B"), (b"\x83", "<H"), (b"\x84", "<I")]
    ],
    (b"R", _ACTION, "", Unpickler._reduce, 4),
    (b"\x81", _ACTION, "", Unpickler._reduce, 4),
    (b"\x92", _ACTION, "", lambda u: u._call(*u._take(3)[:2]), 6),
    (b"o", _ACTION, "", lambda u: u._call(u._stack[0], tuple(u._since_mark()[1:])), 6),
    (b"b", _ACTION, "", Unpickler._build, 2),
    (b"Q", _ACTION, "", Unpickler._persistent, 4),
]
_OPCODES: list[tuple[int, int, Any, Any, int]] = [(_READING, 0, None, Unpickler._unknown, 1)] * 256
for _opcode, _kind, _code, _action, _cost in _ROWS:
    _layout = struct.Struct(_code)
    _OPCODES[ord(_opcode)] = _kind, _layout.size, _layout.unpack_from, _action, _cost
