"""For `mkdocs`: mends the links to source files, which the built site does not hold.

The API page shows the docstrings of what it links to. A link to an example becomes its text.
"""

import re

LINK = re.compile(r"\[`([\w.]+)`\]\((\.\./kfac_jax_port/[^)]+)\)")
EXAMPLE = re.compile(r"\[([^]]+)\]\((\.\./examples/[^)]+)\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    names = [name for name, _ in LINK.findall(markdown)]
    shown = [name for name in names if name.rpartition(".")[0] not in names]  # a module shows its members
    markdown = EXAMPLE.sub(r"\1", LINK.sub(r"[`\1`][kfac_jax_port.\1]", markdown))
    return markdown + "".join(f"\n::: kfac_jax_port.{name}\n" for name in shown)
