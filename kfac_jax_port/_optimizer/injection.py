"""Keeping `optax.inject_hyperparams` from taking the loss for a schedule.

It calls every callable argument with the step's number, before any code of ours runs. But it first binds
the arguments through the factory's signature, so ours puts the callables into boxes there.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_NO_SCHEDULES = ("loss_fn", "example_batch", "example_params", "mask", "blocks")


@dataclasses.dataclass(frozen=True)
class _Box:
    content: Any


class _BoxingSignature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.apply_defaults()  # which hold the keywords of a `functools.partial`
        for name in _NO_SCHEDULES:
            if callable(bound.arguments.get(name)):
                bound.arguments[name] = _Box(bound.arguments[name])
        return bound


def injectable(factory: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    def opened(value: Any) -> Any:
        return value.content if isinstance(value, _Box) else value

    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> _Result:
        return factory(*map(opened, args), **{name: opened(value) for name, value in kwargs.items()})

    build.__signature__ = _BoxingSignature.from_callable(factory)  # type: ignore[attr-defined]
    return build
