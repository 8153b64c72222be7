"""Measures a pickle before it is loaded, by following its opcodes without building any value.

The unpickler allocates whatever a length or a memo number asks for. It also hashes keys by unchecked recursion, so a
deep tuple crashes the process, and a few references to references can describe a tuple that takes years to hash.
"""

from __future__ import annotations

import pickletools

from viewgrain.core.errors import Undecodable
from viewgrain.core.limits import MAX_NESTING

_FREE_BYTES, _MOST_GROWTH = 2**24, 32
_VALUE_BYTES = 16  # What a value counts for, beyond its bytes in the file.

_BUILD, _FILL, _MARK, _PUT, _GET, _FRAME, _STOP, _SKIP, _CIRCULAR = range(9)
_ACTIONS = {
    **dict.fromkeys(["APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"], _FILL),
    **dict.fromkeys(["PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"], _PUT),
    **dict.fromkeys(["GET", "BINGET", "LONG_BINGET"], _GET),
    **dict.fromkeys(["POP", "POP_MARK", "DUP"], _CIRCULAR),  # No other value is written with these.
    "MARK": _MARK,
    "FRAME": _FRAME,
    "STOP": _STOP,
    "PROTO": _SKIP,
}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_TO_THE_MARK = -1


def _described(opcode: pickletools.OpcodeInfo) -> tuple[int, int, int]:
    """Returns an opcode's action, its argument's size as `pickletools` states it, and how many values it takes."""
    action = _ACTIONS.get(opcode.name, _BUILD)
    is_marked = pickletools.markobject in opcode.stack_before
    taken = _TO_THE_MARK if is_marked else len(opcode.stack_before) - (action == _FILL)
    return action, opcode.arg.n if opcode.arg else 0, taken


_OPCODES = {ord(opcode.code): _described(opcode) for opcode in pickletools.opcodes}


def checked_length(data: bytes) -> int:
    """Returns the pickle's length. Raises `Undecodable` over a limit, and `ValueError` or `LookupError` for damage."""
    # A value is [depth, bytes with its references written out, whether it has been referred to].
    stack: list[list[int]] = []
    memo: dict[int, list[int]] = {}
    marks, at, frame_end, repeated = list[int](), 0, 0, 0
    most_repeated, end = _FREE_BYTES + _MOST_GROWTH * len(data), len(data)
    while True:
        start, (action, size, taken) = at, _OPCODES[data[at]]
        at += 1 + size if size >= 0 else _opcode_bytes(data, at, size)
        # The unpickler drops the rest of a frame that an opcode overruns, and would then see other opcodes than we do.
        if at > end or start < frame_end < at:
            raise ValueError("it is cut short")
        if action <= _FILL:
            value = [0, _VALUE_BYTES + at - start, False]
            if taken:
                first = marks.pop() if taken == _TO_THE_MARK else len(stack) - taken
                if action == _FILL:
                    value = stack[first - 1]
                    if value[2]:
                        raise Undecodable("the pickle holds a value that contains itself")
                _take(value, stack, first)
            if action == _BUILD:
                stack.append(value)
        elif action == _MARK:
            marks.append(len(stack))
        elif action <= _FRAME:
            argument = data[start + 1 : at]
            number = int(argument) if size < 0 else int.from_bytes(argument, "little") if size else len(memo)
            if action == _GET:
                stack.append(value := memo[number])
                value[2] = True
                if (repeated := repeated + value[1]) > most_repeated:
                    cause = f"the pickle's references repeat over {most_repeated:,} bytes, the limit for its size"
                    raise Undecodable(cause)
            elif number > end or (action == _FRAME and start < frame_end):
                raise ValueError("a number is larger than the file, or frames overlap")
            elif action == _PUT:
                memo[number] = stack[-1]
            else:
                frame_end = at + number
        elif action == _STOP:
            (_,) = stack
            return at
        elif action == _CIRCULAR:
            raise Undecodable("the pickle holds a value that contains itself")


def _opcode_bytes(data: bytes, at: int, size: int) -> int:
    """Returns the length of an opcode whose argument has no fixed size."""
    if size == pickletools.UP_TO_NEWLINE:
        line_end = data.index(b"\n", at + 1)
        return (data.index(b"\n", line_end + 1) if data[at] in b"ci" else line_end) + 1 - at  # A global has two lines.
    count = _LENGTH_BYTES[size]
    return 1 + count + int.from_bytes(data[at + 1 : at + 1 + count], "little")


def _take(value: list[int], stack: list[list[int]], first: int) -> None:
    """Moves `stack[first:]` into `value`."""
    for depth, size, _ in stack[first:]:
        value[1] += size
        if depth >= value[0]:
            value[0] = depth + 1
    del stack[first:]
    if value[0] > MAX_NESTING:
        raise Undecodable(f"the pickle is nested more than {MAX_NESTING} levels deep, which is the limit")
