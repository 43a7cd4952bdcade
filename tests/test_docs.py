"""Every example in the README, the manual, the docstrings and `examples/` runs."""

import doctest
import importlib.util
import inspect
import operator
import pkgutil
import re
import runpy
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import kfac_jax_port as kj
from docs.hooks import EXAMPLE, LINK

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]
MODULES = [
    importlib.import_module(info.name)
    for info in pkgutil.walk_packages(kj.__path__, "kfac_jax_port.")
    if info.name != "kfac_jax_port.keras" or importlib.util.find_spec("keras")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses look their module up
    missing = []
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
        if lacks := [
            x for x in ("haiku", "keras") if f"import {x}" in block and not importlib.util.find_spec(x)
        ]:
            missing += lacks
        else:
            exec(compile(block, f"{page.name}, block {index + 1}", "exec"), vars(module))
    if missing:
        pytest.skip(f"the blocks that need {missing} were left out; the others passed")


@pytest.mark.parametrize(
    "module", [m for m in MODULES if ">>>" in Path(m.__file__).read_text()], ids=lambda m: m.__name__
)
def test_docstrings(module):
    names = {"jax": jax, "jnp": jnp, "optax": optax} | {name: getattr(kj, name) for name in kj.__all__}
    result = doctest.testmod(module, extraglobs=names)
    assert result.attempted and not result.failed


def test_the_api_page_links_every_public_name_to_its_docstring():
    pytest.importorskip("keras")
    links = dict(LINK.findall((ROOT / "docs" / "api.md").read_text()))
    members = (f"{name}.{x}" for name in ("keras", "wals") for x in getattr(kj, name).__all__)
    assert links.keys() == {*kj.__all__, "linen", "nnx", *members}
    for name, link in links.items():
        value = inspect.unwrap(operator.attrgetter(name)(kj))
        assert value.__doc__ and (ROOT / "docs" / link).samefile(inspect.getfile(value)), name


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_into_the_manual_arrive(page):
    """`mkdocs` checks only those inside it."""
    links = re.findall(r"\]\((docs/[^)#]+)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE) if anchor else [""]
        assert (ROOT / path).exists() and anchor in [
            re.sub(r"[^\w ]", "", x).lower().replace(" ", "-") for x in headings
        ]


def test_links_to_examples_arrive():
    links = [link for page in ROOT.glob("docs/*.md") for _, link in EXAMPLE.findall(page.read_text())]
    assert links and all((ROOT / "docs" / link).is_file() for link in links)


def test_the_text_classifier_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "text_classifier.py"))
    output = capsys.readouterr().out
    assert "held-out accuracy: 1.00" in output and "about travel" in output


def test_two_towers_improve_on_the_wals_factors(capsys):
    runpy.run_path(str(ROOT / "examples" / "wals_two_towers.py"), run_name="__main__")
    before, after = map(float, re.findall(r"(?:by chance, |K-FAC steps: )([\d.]+)", capsys.readouterr().out))
    assert after < before


def test_the_laplace_approximation_is_better_calibrated(capsys):
    runpy.run_path(str(ROOT / "examples" / "laplace.py"))
    before, after = re.findall(r"calibration error ([\d.]+), log loss ([\d.]+)", capsys.readouterr().out)
    assert float(after[0]) < 0.6 * float(before[0]) and float(after[1]) < float(before[1])


def test_the_keras_model_learns_and_is_calibrated(capsys):
    pytest.importorskip("keras")
    runpy.run_path(str(ROOT / "examples" / "keras_ranking.py"))
    area, ratio = map(float, re.findall(r"(?:AUC|clicks:) ([\d.]+)", capsys.readouterr().out))
    assert area > 0.73 and 0.95 < ratio < 1.05
