"""The manual's code runs, its links lead somewhere, and it has every public name."""

import pkgutil
import re
import sys

import pytest

import spacecodec
from tests.helpers import run_python, script
from tests.manual import API, PAGES, doc_programs, undocumented


@pytest.mark.parametrize("source", doc_programs(None))
def test_a_code_block_of_the_manual_runs(source, tmp_path):
    if "mpe2" in source and sys.version_info < (3, 11):
        pytest.skip("those versions of its environments need Python 3.11")
    assert "Traceback" not in run_python(script(tmp_path, source)).stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name}" not in readme.read_text("utf-8")] == []


def test_every_public_module_is_on_the_api_page():
    modules = [module.name for module in pkgutil.iter_modules(spacecodec.__path__) if module.name[0] != "_"]
    assert "vector" in modules
    assert [name for name in modules if f"`spacecodec.{name}`" not in API] == []


@pytest.mark.parametrize("module", ["spacecodec", "spacecodec.vector", "spacecodec.wrappers", "spacecodec.pettingzoo"])
def test_every_public_name_is_documented(module):
    assert undocumented(module) == []


@pytest.mark.parametrize("name", ["make_vec", "call_each", "step_seconds", "max_restarts", "kwargs_list"])
def test_a_name_that_is_missing_from_the_api_page_is_noticed(name):
    gaps = undocumented("spacecodec.vector", API.replace(name, "other"))
    assert {gap.split()[0] for gap in gaps} == {name}


def test_a_missing_docstring_is_noticed(monkeypatch):
    monkeypatch.setattr(spacecodec.leaves, "__doc__", None)
    assert undocumented("spacecodec") == ["leaves of leaves has no useful docstring"]
