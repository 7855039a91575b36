"""The Python blocks of each page run, in order, in one namespace; see also test_recipes.py."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import graphfuse as gf
from graphfuse import metrics, models

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text()) and page.stem != "recipes"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [*PAGES, *ROOT.glob("[ck]*/README.md")], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (gf, metrics, models)
    for name in module.__all__
    if name not in ("reference", "NORMS", "Group", "Smoothness")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_has_an_example_that_runs(name):
    names = {"gf": gf, "metrics": metrics, "models": models, "torch": torch}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
