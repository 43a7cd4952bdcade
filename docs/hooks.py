"""For `mkdocs`: the API page links to source files, and on the built site it shows their docstrings."""

import re

LINK = re.compile(r"\[`([\w.]+)`\]\((\.\./kfac_jax_port/[^)]+)\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    names = [name for name, _ in LINK.findall(markdown)]
    shown = [name for name in names if name.rpartition(".")[0] not in names]  # a module shows its members
    markdown = LINK.sub(r"[`\1`][kfac_jax_port.\1]", markdown)
    return markdown + "".join(f"\n::: kfac_jax_port.{name}\n" for name in shown)
