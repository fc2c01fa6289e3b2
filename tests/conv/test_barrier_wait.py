"""When a Hopper kernel gives up on a barrier, by running the wait's PTX against a made-up clock."""

import itertools
import operator
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "ffi/jit/kernels/hopper.cuh"
OPERATIONS = {
    "mov": lambda a: a, "add": operator.add, "sub": operator.sub, "shr": operator.rshift,
    "xor": operator.xor, "and": operator.and_, "setp": operator.lt,
}  # fmt: skip
SECOND = 10**9


def trap_time(polls):
    """`polls` are the clock's nanoseconds at each failed poll. None if the wait outlasts them."""
    body = re.search(r'void Await\(.*?R"\(\{(.*?)\}\)"', SOURCE.read_text(), re.S)[1]
    program = [re.split(r"[\s,]+", line.strip(" ;")) for line in body.strip().splitlines()]
    values, place, polls = {}, 0, iter(polls)
    while (words := program[place])[0] != "trap":
        place, name = place + 1, words[0].split(".")[0]
        if name == "mbarrier":
            if (now := next(polls, None)) is None:
                return None
            values |= {"p": False, "%%globaltimer_lo": now % 2**32, "%%globaltimer_hi": now >> 32}
        elif name == "@p" and values["p"]:
            place = program.index([f"{words[2]}:"])
        elif name in OPERATIONS:
            operands = (int(w) if w.isdigit() else values[w] for w in words[2:])
            values[words[1]] = OPERATIONS[name](*operands)
    return now


def test_a_wait_that_never_ends_traps():
    assert trap_time(itertools.count(0, SECOND // 2000)) == pytest.approx(21 * SECOND, rel=0.2)


def test_a_debuggers_pauses_do_not_count():
    assert trap_time(range(0, 1000 * 3600 * SECOND, 3600 * SECOND)) is None
