"""Reading a compiled program: the traffic between devices, and the kernels that it launches."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*\{$(.*?)^\}$", re.M | re.S)
_INSTRUCTION = re.compile(r" = .*? ([a-z][a-z\-]*)\((.*)")
_NO_KERNEL = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


def collective_bytes(hlo: str) -> int:
    """The bytes in the results of all collectives on one device. A loop's body is counted once."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for result in _COLLECTIVE.findall(hlo)
        for _, bits, shape in _ARRAY.findall(result)
    )


def distinct_kernels(hlo: str) -> int:
    """Those that a CPU's compiler generates code for: equal fusions share it, and a library's need none."""
    computations, found = dict(_COMPUTATION.findall(hlo)), set()
    for name in re.findall(r"kind=kLoop, calls=%([\w.\-]+)", hlo):
        body = re.sub(r", metadata=\{[^}]*\}|to_apply=%[\w.\-]+", "", computations[name])
        words = re.split(r"(%[\w.\-]+)", body)
        words[1::2] = [str(words.index(word)) for word in words[1::2]]  # each name by where it first stands
        found.add("".join(words))
    return len(found)


def copies(hlo: str, length: int) -> int:
    """Of arrays with that many rows."""
    return len(re.findall(rf" = \w+\[{length}[,\]]\S* copy\(", hlo))


class Launches(NamedTuple):
    kernels: int = 0
    waits: int = 0  # conditionals, and loops of unknown length: the host waits for the device to decide
    loops: int = 0  # of a known length

    def plus(self, other: "Launches", times: int = 1) -> "Launches":
        return Launches._make(mine + times * theirs for mine, theirs in zip(self, other, strict=True))


def launches(hlo: str, turns: int = 0) -> Launches:
    """What a program launches if conditionals take their shortest branch, and open-ended loops `turns`.

    For a training step, the default is a step without a refresh.
    """
    computations = {name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(hlo)}

    def of(name: str) -> Launches:
        total = Launches()
        for opcode, rest in computations[name]:
            called = dict(re.findall(r"(\w+)=%([\w.\-]+)", rest))
            if opcode == "while" and (known := re.search(r'known_trip_count":\{"n":"(\d+)', rest)):
                total = total.plus(Launches(loops=1)).plus(of(called["body"]), int(known[1]))
            elif opcode == "while":
                total = total.plus(Launches(waits=1).plus(of(called["condition"])), turns + 1)
                total = total.plus(of(called["body"]), turns)
            elif opcode == "conditional":
                branches = [name for name in re.findall(r"%([\w.\-]+)", rest) if name in computations]
                total = total.plus(Launches(waits=1)).plus(min(map(of, branches)))
            elif opcode == "call":
                total = total.plus(of(called["to_apply"]))
            elif opcode not in _NO_KERNEL:
                total = total.plus(Launches(kernels=1))
        return total

    return of(re.findall(r"^ENTRY %([\w.\-]+)", hlo, re.M)[0])
