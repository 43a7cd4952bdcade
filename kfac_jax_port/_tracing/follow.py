"""Following each parameter through rearrangements to the operations that use it."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping

from kfac_jax_port._primitives import UNCHANGED
from kfac_jax_port._tracing import adapters, experts, linear, lookups
from kfac_jax_port._tracing.convolution import convolution
from kfac_jax_port._tracing.marks import mark_p
from kfac_jax_port._tracing.objective import model_values
from kfac_jax_port._tracing.pool import pool_p
from kfac_jax_port._tracing.program import LOOKUPS, Body, Program, Step, Value, upstream
from kfac_jax_port._tracing.rearrange import rearranged
from kfac_jax_port._tracing.uses import Linear, Lookup, Opaque, Use
from kfac_jax_port._tracing.views import Run, View, moving

_REASONS = {
    "while": "it is used inside a while_loop",
    "custom_vjp_call": "it is used inside a custom_vjp",
    "custom_jvp_call": "it is used inside a custom_jvp",
    "shard_map": "it is used inside a shard_map",
    **dict.fromkeys(("new_ref", "swap", "addupdate"), "it is stored in a reference"),
}
_PRODUCTS = {
    "dot_general": linear.dense,
    "scaled_dot": linear.scaled,
    "conv_general_dilated": convolution,
    "ragged_dot_general": experts.ragged,
}


def find_uses(program: Program) -> dict[str, list[Use]]:
    """Each parameter's uses that the loss depends on."""
    follower = _Follower(program, program.params)
    # A slice of a kernel is a smaller kernel, but a slice of a table is a lookup. Only now is it
    # known which is which.
    tables = [name for name, found in follower.uses.items() if _is_sliced_table(program.params[name], found)]
    if tables:
        follower = _Follower(program, program.params, tables)
    uses = _with_adapters(program, follower)
    for name, found in uses.items():
        uses[name] = _as_biases(found) or found
    for output in program.empty_lookups:  # which table it was of is lost, so any that fits and is unused
        for name, (_, *row) in ((n, value.shape) for n, value in program.params.items() if value.shape):
            fits = list(output.shape[len(output.shape) - len(row) :]) == row
            if fits and all(isinstance(use, Opaque) for use in uses[name]):
                uses[name].append(lookups.empty(name, program.params[name].shape, output))
    return uses


def _with_adapters(program: Program, follower: "_Follower") -> dict[str, list[Use]]:
    """Returns the parameters' uses, with the factors of a product of weights as layers that read the data.

    `follower` took `a` and `b` in `x @ (W + a @ b)` for each other's inputs. Here each such product is
    followed as if it were a parameter. If the model uses it only as the weights of layers, then those take
    the place of the product among the factors' uses.
    """
    steps = adapters.weight_products(program)
    if not steps:
        return follower.uses
    # A parameter's name is a path that the user chose, so these start with a character that none would have.
    products = {f"\0product {index}": step for index, step in enumerate(steps)}
    merged = _Follower(program, {name: step.outputs[0] for name, step in products.items()}, of_products=True)
    tagged, in_model = upstream(step.inputs[1] for step in program.marks), model_values(program)
    # A block cannot mix the two readings. So one product that is no layer's weights rules out all that share
    # a factor with it, and the search starts again.
    ruled_out: set[str] = set()
    while True:
        uses, count = follower.uses | merged.uses, len(ruled_out)
        for name, step in reversed(products.items()):  # so that a factor may be a product itself
            output = step.outputs[0]
            views = {value: follower.views[value] + merged.views[value] for value in step.inputs}
            owners = {view.name for held in views.values() for view in held if view.gain}
            model = tagged if output in tagged else in_model
            derived = adapters.factor_uses(program, step, views, uses[name], model)
            if derived is None or owners & ruled_out:
                ruled_out |= owners
            elif not all(isinstance(use, Opaque) for use in derived):
                for owner in owners:
                    uses[owner] = _replaced(uses[owner], output, [x for x in derived if x.name == owner])
        if len(ruled_out) == count:
            return {name: uses[name] for name in program.params}


def _replaced(uses: list[Use], output: Value, new: list[Use]) -> list[Use]:
    """Returns `uses` with `new` in place of those at `output`. The first use orients a block."""
    place = next((index for index, use in enumerate(uses) if use.output is output), len(uses))
    return [*uses[:place], *new, *(use for use in uses[place:] if use.output is not output)]


def _as_biases(uses: list[Use]) -> list[Use] | None:
    """A matrix whose rows are all added, but each by itself, is a stack of biases and no position table."""
    positions = [use for use in uses if isinstance(use, Lookup) and use.as_bias]
    biases = [use.as_bias for use in positions if use.as_bias]
    rows = {row for bias in biases for row in bias.arrangement.group_index.tolist()}
    if not biases or len(rows) < biases[0].folding.shape[0]:
        return None
    if any(not isinstance(use, Opaque) for use in uses if use not in positions):
        return None
    return [*biases, *(use for use in uses if use not in positions)]


def _is_sliced_table(parameter: Value, uses: list[Use]) -> bool:
    kernel = any(isinstance(use, Linear) and use.inputs for use in uses)
    looked_up = any(isinstance(use, Lookup) and use.kind != "position" for use in uses)
    stray = len(parameter.shape) > 1 and any(isinstance(use, Opaque) for use in uses)
    return not kernel and (looked_up or stray) and any(step.name == "slice" for step in parameter.consumers)


class _Follower:
    """Finds the uses of `weights`, which are the parameters or, with `of_products`, products of them."""

    def __init__(
        self, program: Program, weights: Mapping[str, Value], sliced_tables: Collection[str] = (),
        of_products: bool = False,
    ) -> None:  # fmt: skip
        self.weights, self.sliced_tables, self.of_products = weights, sliced_tables, of_products
        self.useful = upstream([program.loss])
        self.uses: dict[str, list[Use]] = {name: [] for name in weights}
        self.views: dict[Value, list[View]] = defaultdict(list)
        self.products: dict[Value, list[tuple[View, Linear]]] = defaultdict(list)  # may yet get a bias
        for name, value in weights.items():
            self.views[value].append(View.stacked(name, value.body.loops, value.shape))
        self._visit(program.body)
        self._leave(program.loss, program.loss, "it is the loss itself")

    def _visit(self, body: Body) -> None:
        for step in body.steps:
            if step.bodies:
                self._enter(step)
                continue
            for side, value in enumerate(step.inputs):
                self._pass_products(step, side)
                for view in self.views.get(value, ()):
                    self._follow(step, side, view)

    def _unknown(self, step: Step, view: View) -> None:
        reason = _REASONS.get(step.name, f"it passes through `{step.label}`, which is no layer")
        if any(value.has_gradient and not (value.is_float or value.is_mutable) for value in step.outputs):
            reason = f"the result of its `{step.label}` is not real"
        for value in step.written:
            self._add(reason, view, value)

    def _add(self, use: Use | str, view: View, output: Value) -> None:
        frozen = view.gain == 0
        if isinstance(use, str):
            use = Opaque(view.name, output, use)
        elif isinstance(use, Lookup):
            use.gain = abs(view.gain)
        # A frozen lookup is kept so that its table has an empty gradient rather than a dense one.
        if (isinstance(use, Lookup) and use.kind != "position") or (use.output in self.useful and not frozen):
            self.uses[view.name].append(use)

    def _leave(self, inner: Value, outer: Value, reason: str) -> None:
        for view in self.views.get(inner, ()):
            self._add(reason, view, outer)

    def _enter(self, step: Step) -> None:
        for body in step.bodies:
            operands = step.inputs[1:] if step.name == "cond" else step.inputs
            for index, (outer, inner) in enumerate(zip(operands, body.inputs, strict=True)):
                for view in self.views.get(outer, ()):
                    if step.name != "scan":
                        self.views[inner].append(view)
                    elif index < step.carried.start:
                        loops = (*view.loops, (Run(body.loops[-1]),))
                        self.views[inner].append(dataclasses.replace(view, loops=loops))
                    elif index in step.carried or view.shape[0] != outer.shape[0]:
                        self._add("it is a scan's carry, or a part of its steps", view, inner)
                    else:
                        moved = dataclasses.replace(view, axes=view.axes[1:], starts=view.starts[1:])
                        self.views[inner] += [dataclasses.replace(moved, loops=(*view.loops, view.axes[0]))]
            self._visit(body)
            for index, (inner, outer) in enumerate(zip(body.outputs, step.outputs, strict=True)):
                self._leave(inner, outer, f"it is returned from a {step.name}")
                if index < len(step.carried):
                    self._leave(inner, body.inputs[step.carried[index]], "it is a scan's carry")

    def _pass_products(self, step: Step, side: int) -> None:
        value = step.inputs[side]
        for view, kernel in self.products.get(value, ()) if _used_once(value) else ():
            if step.name in (*UNCHANGED, "transpose", "reshape", "squeeze") and len(step.outputs) == 1:
                for moved in (rearranged(step, side, view) or [[]])[0]:
                    self.products[step.outputs[0]].append((moved, kernel))

    def _follow(self, step: Step, side: int, view: View) -> None:
        # Layers and rearrangements give real arrays. These two may pass other arrays along beside them.
        is_real = step.outputs and all(value.is_float for value in step.written)
        if not is_real and step.name not in ("optimization_barrier", "device_put"):
            self._unknown(step, view)
            return
        output = step.outputs[0]
        if step.eqn.primitive is mark_p and side:
            return
        if step.name == "slice" and view.name in self.sliced_tables and _slices_rows(step):
            self._add(lookups.gather(step, view), view, output)
        elif step.name == "concatenate" and "batch" in output.origins:  # a class token, say
            moved = (rearranged(step, side, view) or [[view]])[0][0]
            is_table = any(isinstance(use, Lookup) for use in self.uses[view.name])
            self._add(
                self._added(moved, output) if is_table else linear.elementwise(moved, output), view, output
            )
        elif (moved_views := rearranged(step, side, view)) is not None:
            for value, views in zip(step.outputs, moved_views, strict=True):
                self.views[value] += views
        elif step.name in LOOKUPS and side == 0:
            self._add((lookups.bag if step.name == pool_p.name else lookups.gather)(step, view), view, output)
        elif step.name in _PRODUCTS:
            layer = _PRODUCTS[step.name](step, side, view)
            self._add(layer, view, output)
            if isinstance(layer, Linear) and step.name != "ragged_dot_general":  # its rows share no bias
                self.products[output].append((linear.product_view(layer), layer))
        elif step.name in ("add", "add_any", "sub"):
            self._sum(step, side, view)
        elif step.name == "reduce_sum" and (term := _one_term(step, view)):  # as in `stack([W, ...]).sum(0)`
            if self.of_products or "batch" not in output.origins:
                self.views[output].append(term)
            else:
                self._add(self._added(term, output), view, output)
        elif step.name == "mul" and self._is_scale(step, side, view):
            self._add(linear.scale(step, side, view), view, output)
        else:
            self._unknown(step, view)

    def _is_matrix(self, name: str, view: View) -> bool:
        """Whether the parameter has several long axes, beside one that stacks the layers of a scan."""
        long = sum(size > 1 for size in self.weights[name].tap_shape)
        return long - len(moving(*view.loops)) > 1

    def _is_scale(self, step: Step, side: int, view: View) -> bool:
        other = step.inputs[1 - side]
        squared = any(theirs.name == view.name for theirs in self.views.get(other, ()))
        return not squared and ("batch" in other.origins or not self._is_matrix(view.name, view))

    def _sum(self, step: Step, side: int, view: View) -> None:
        output, other = step.outputs[0], step.inputs[1 - side]
        view = linear.spread(view, step.inputs[side], output)
        if (step.name, side) == ("sub", 1):
            view = dataclasses.replace(view, gain=-view.gain)
        takes_bias = _used_once(other) and step.name != "sub"
        for product, kernel in self.products.get(other, ()) if takes_bias else ():
            if other.is_data and (folding := linear.completes(view, product, kernel)):
                bias = linear.elementwise(view, output)
                kernel.bias = dataclasses.replace(bias, folding=folding)
                return self._add(bias, view, output)
        # A frozen kernel may come in with the batch. If `other` is data after all, no layer will follow.
        is_weights = self.of_products or "batch" not in other.origins
        if is_weights and output.shape == step.inputs[side].shape and output.shape:
            self.views[output].append(view)  # still weights: 1 + scale, or W + AB
            return None
        return self._add(self._added(view, output), view, output)

    def _added(self, view: View, output: Value) -> Use:
        """Returns the use of weights that join the data as they are: a position table, or a bias."""
        table = None
        if self._is_matrix(view.name, view):
            width = next(size for size in reversed(self.weights[view.name].tap_shape) if size > 1)
            table = lookups.position(view, output, width)
        return table or linear.elementwise(view, output)


def _one_term(step: Step, view: View) -> View | None:
    """Returns the view of a `reduce_sum`'s result, if the weights are one term of each of its sums."""
    axes, old = step.params["axes"], step.inputs[0].shape
    if not step.outputs[0].shape or any(view.shape[axis] > 1 for axis in axes):
        return None
    return view.reshape([1 if axis in axes else size for axis, size in enumerate(old)], step.outputs[0].shape)


def _used_once(value: Value) -> bool:
    return len(value.consumers) == 1 and value not in value.body.outputs


def _slices_rows(step: Step) -> bool:
    return step.inputs[0].shape[1:] == step.outputs[0].shape[1:] and set(step.params["strides"] or [1]) == {1}
