"""The examples in the docstrings, the README and docs/ give what they show, and the links work."""

import doctest
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import flax.nnx
import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_conv as jcc
from benchmarks import tables

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_docstrings():
    runner = doctest.DocTestRunner()
    public = {name: getattr(jcc, name) for name in jcc.__all__}
    for info in pkgutil.iter_modules(jcc.__path__):
        if not info.name.startswith("_"):
            module = importlib.import_module(f"jax_cudnn_conv.{info.name}")
            public |= {f"{info.name}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in public.items():
        names = (
            vars(importlib.import_module(value.__module__))
            | vars(jcc)
            | {"nnx": flax.nnx}
            | {"jax": jax, "jnp": jnp}
        )
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None))
    assert runner.tries > 0
    assert runner.failures == 0


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_pages(page):
    """A page's examples build on each other, and assert what they claim."""
    try:
        with jax.numpy_rank_promotion("allow"):  # As users have it. Keras needs it.
            exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "example"})
    finally:
        jcc.uninstall()


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=os.path.basename
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_that_is_released_has_no_relative_link(tmp_path):
    page = Path(shutil.copy(PAGES[0], tmp_path))
    address = "https://example.org/a&b"
    subprocess.run([ROOT / "scripts/absolute_links.sh", address, "v1", page], check=True)
    before, after = (re.findall(r"\]\((.*?)\)", each.read_text()) for each in (PAGES[0], page))
    kinds = ["raw" if link.endswith(".png") else "blob" for link in before]
    assert after == [
        f"{address}/{kind}/v1/{link}" for kind, link in zip(kinds, before, strict=True)
    ]
    assert "raw" in kinds


def test_the_published_tables_are_those_of_the_data():
    page = tables.PAGE.read_text()
    assert tables.filled(re.sub(r"^\|.*\n", "", page, flags=re.MULTILINE)) == page
