"""Reading a compiled program: the traffic between devices, and the kernels that it launches."""

import collections
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*\{$(.*?)^\}$", re.M | re.S)
_INSTRUCTION = re.compile(r"%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_NO_KERNEL = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")
_CONTROL = ("while", "conditional")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # in place; the operand that holds the new values


def collective_bytes(hlo: str) -> int:
    """The bytes in the results of all collectives on one device. A loop's body is counted once."""
    return sum(map(_bytes, _COLLECTIVE.findall(hlo)))


def _arrays(result: str) -> list[tuple[int, list[int]]]:
    """Returns the bytes of an entry and the shape, for each array in an instruction's type."""
    return [
        (int(bits or 8) // 8, [int(size) for size in shape.split(",") if size])
        for _, bits, shape in _ARRAY.findall(result)
    ]


def _bytes(result: str) -> int:
    return sum(size * math.prod(shape) for size, shape in _arrays(result))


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


class _Instruction(NamedTuple):
    computation: str
    name: str
    result: str  # its type
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    def called(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([\w.\-]+)", self.attributes)[0]

    @property
    def known_turns(self) -> int | None:
        known = re.search(r'known_trip_count":\{"n":"(\d+)', self.attributes)
        return int(known[1]) if known else None


_Program = dict[str, dict[str, _Instruction]]  # by computation and by name; a computation's root is its last


def _parse(hlo: str) -> _Program:
    return {
        computation: {
            name: _Instruction(computation, name, result, opcode, tuple(_NAME.findall(operands)), attributes)
            for name, result, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }
        for computation, body in _COMPUTATION.findall(hlo)
    }


def _executed(hlo: str, program: _Program, turns: int, choose: Callable[..., Any]) -> list[_Instruction]:
    """Lists the kernels, loops and conditionals of one run. `choose` is `min` or `max` of the branches."""

    def of(computation: str) -> list[_Instruction]:
        run = []
        for x in program[computation].values():
            if x.opcode == "while" and x.known_turns is not None:
                run += [x, *of(x.called("body")) * x.known_turns]
            elif x.opcode == "while":
                run += [x, *of(x.called("condition"))] * (turns + 1) + of(x.called("body")) * turns
            elif x.opcode == "conditional":
                run += [x, *choose((of(n) for n in _NAME.findall(x.attributes) if n in program), key=len)]
            elif x.opcode == "call":
                run += of(x.called("to_apply"))
            elif x.opcode not in _NO_KERNEL:
                run.append(x)
        return run

    return of(re.findall(r"^ENTRY %([\w.\-]+)", hlo, re.M)[0])


class Launches(NamedTuple):
    kernels: int
    waits: int  # conditionals, and loops of unknown length: the host waits for the device to decide
    loops: int  # of a known length


def launches(hlo: str, turns: int = 0) -> Launches:
    """What a program launches if conditionals take their shortest branch, and open-ended loops `turns`.

    For a training step, the default is a step without a refresh.
    """
    run = _executed(hlo, _parse(hlo), turns, min)
    kernels = sum(x.opcode not in _CONTROL for x in run)
    loops = sum(x.known_turns is not None for x in run)
    return Launches(kernels, len(run) - kernels - loops, loops)


class Work(NamedTuple):
    """What one kernel on a GPU does. Only the operations of products and of factorizations are counted."""

    bytes: int  # read and written
    operations: float = 0
    arithmetic: str | None = None  # "bfloat16", "TF32", "float32" or "factorization"


def work(hlo: str, refresh: bool = False) -> list[Work]:
    """Lists the work of each kernel in a training step that was compiled for a GPU.

    With `refresh`, open-ended loops turn once and conditionals take their longest branch.
    """
    program = _parse(hlo)
    run = _executed(hlo, program, int(refresh), max if refresh else min)
    return [_work(x, program) for x in run if x.opcode not in _CONTROL]


def _work(kernel: _Instruction, program: _Program) -> Work:
    if kernel.opcode == "fusion":
        return Work(_fused_bytes(program[kernel.called("calls")]))
    operands = [program[kernel.computation][name].result for name in kernel.operands]
    if kernel.opcode != "custom-call":
        return Work(sum(map(_bytes, [kernel.result, *operands])))
    (size, result), *_ = _arrays(kernel.result)  # the others are a library's scratch space
    moved, entries = size * math.prod(result) + sum(map(_bytes, operands)), math.prod(result)
    if "gemm_backend_config" in kernel.attributes:
        config = json.loads(kernel.attributes.split("backend_config=")[1])["gemm_backend_config"]
        ((size, shape),), axes = _arrays(operands[0]), config["dot_dimension_numbers"]
        terms = math.prod(shape[int(axis)] for axis in axes["lhs_contracting_dimensions"])
        is_full = "HIGHEST" in config["precision_config"]["operand_precision"]
        return Work(moved, 2 * entries * terms, "bfloat16" if size == 2 else "float32" if is_full else "TF32")
    for routine, share in (("potrf", 1 / 3), ("triangularSolve", 1)):  # of a side cubed
        if routine in kernel.attributes:
            return Work(moved, share * entries * result[-1], "factorization")
    return Work(moved)


def _fused_bytes(fusion: dict[str, _Instruction]) -> int:
    """Counts the bytes that a fusion moves. It skips the rest of an array that it slices or updates."""
    users = collections.defaultdict(list)
    for user in fusion.values():
        for name in user.operands:
            users[name].append(user)

    def read(array: _Instruction) -> int:
        def by(user: _Instruction) -> int:
            if user.opcode == "bitcast":
                return read(user)
            if user.opcode in _UPDATES and user.operands[0] == array.name:
                return 0
            return _bytes((user if user.opcode in ("slice", "dynamic-slice", "gather") else array).result)

        return min(sum(map(by, users[array.name])), _bytes(array.result))

    def written(array: _Instruction) -> int:
        if array.opcode in ("tuple", "bitcast"):
            return sum(written(fusion[name]) for name in array.operands)
        return _bytes(
            (fusion[array.operands[_UPDATES[array.opcode]]] if array.opcode in _UPDATES else array).result
        )

    return sum(read(x) for x in fusion.values() if x.opcode == "parameter") + written([*fusion.values()][-1])
