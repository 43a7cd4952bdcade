"""`"none"`: the gradient as it is, with no state."""

from typing import Any

from kfac_jax_port._rules.base import Context, Leaves, Rule, Steps


class Identity(Rule[None]):
    title, kinds = "identity", ("none",)

    def init(self, params: Leaves) -> None:
        return None

    def apply(self, state: None, context: Context) -> tuple[Steps, None]:
        return Steps.of({self.name: context.gradients.compact(self.name)}), None

    def scale(self, table_scale: Any, normalize: bool) -> float:
        return 1.0
