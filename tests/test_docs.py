"""The Python in the docs runs, and the API page names everything that is public."""

import importlib.util
import os
import re

import pytest
import torch

from programs import ROOT, python

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]
RECIPES = [ROOT / "docs" / "libraries.md", ROOT / "docs" / "large-models.md"]
KERNELS = ROOT / "docs" / "kernels.md"  # tests/custom runs its code


def code_in(text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def read(page):
    return page.read_text(encoding="utf-8")


def recipes():
    sections = [section.split("\n", 1) for page in RECIPES for section in read(page).split("\n## ")[1:]]
    return [pytest.param(code_in(text), id=title) for title, text in sections if code_in(text)]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in (*RECIPES, KERNELS) and code_in(read(p))], ids=lambda page: page.name
)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text(code_in(read(page)), encoding="utf-8")
    python("page.py", cwd=tmp_path)


@pytest.mark.skipif("TEST_LIBRARIES" not in os.environ, reason="downloads models: set TEST_LIBRARIES=1")
@pytest.mark.parametrize("code", recipes())
def test_a_librarys_recipe_runs(code, tmp_path):
    for name in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        assert importlib.util.find_spec(name), f"{name} is missing: pip install '.[libraries]'"
    python("-c", code, cwd=tmp_path, YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(tmp_path))


def test_the_api_page_names_the_public_surface():
    page = read(ROOT / "docs" / "api.md")
    names = [*torch.keel.__all__, *(f"KEEL_{name.upper()}" for name in torch.keel.get_settings())]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"```.*?```", "", read(page), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []
