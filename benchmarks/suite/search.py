"""The two searches: for the best setting, and for the length of a run that reaches a target."""

import functools
import math
from collections.abc import Callable

Index = tuple[int, ...]
_MAX_MOVES = 40
_RUNGS = range(-8, 3)


def descend(loss: Callable[[Index], float], start: Index) -> Index:
    """A lattice point that is no worse than any neighbour.

    Axis 0 is the rate. Axis 1, the tables' scale, and the last, the weight decay, are multiples of it. Moving
    one of those against the rate about keeps their product, so these diagonals are neighbours too.
    """
    loss, axes = functools.cache(loss), range(len(start))
    moves = [tuple(sign * (axis == moved) for axis in axes) for moved in axes for sign in (-1, 1)]
    for moved in sorted({*axes[1:2], *axes[1:][-1:]}):
        moves += [(sign, *(-sign * (axis == moved) for axis in axes[1:])) for sign in (-1, 1)]
    best = start
    for _ in range(_MAX_MOVES):
        if math.isinf(loss(best)):
            best = (best[0] - 1, *best[1:])
            continue
        for position, move in enumerate(moves):
            neighbour = tuple(index + change for index, change in zip(best, move, strict=True))
            if loss(neighbour) < loss(best):
                best = neighbour
                moves = moves[position:] + moves[:position]  # keep going that way, and retry failures last
                break
        else:
            return best
    raise RuntimeError(f"No best setting within {_MAX_MOVES} moves of {start}: check that the task trains.")


def bracket(
    loss: Callable[[int], float], target: float, budget: int, first: int = 0
) -> tuple[int, int] | None:
    """Two lengths, √2 apart, of which only the longer reaches `target`, or None if no length does.

    Rung `k` has `budget · √2^k` steps, from a sixteenth of the budget to twice it. If the shortest reaches,
    both lengths are that one. From the rung `first` the search goes the way that the loss falls, since a long
    run may overfit, and miss what a shorter one reaches.
    """

    def steps(rung: int) -> int:
        return max(1, round(budget * 2 ** (rung / 2)))

    at, rung = functools.cache(lambda rung: loss(steps(rung))), first
    while at(rung) > target:
        lower = (other for other in (rung + 1, rung - 1) if other in _RUNGS and at(other) < at(rung))
        if (found := next(lower, None)) is None:
            return None
        rung = found
    while rung - 1 in _RUNGS and at(rung - 1) <= target:
        rung -= 1
    return steps(max(rung - 1, _RUNGS.start)), steps(rung)
