"""The manual's code runs, its links lead somewhere, and it has every public name."""

import functools
import pkgutil
import re
import sys
from typing import NamedTuple

import pytest
from gymnasium.vector import VectorEnv

import spacecodec
from tests.helpers import run_python, script
from tests.manual import API, PAGES, doc_programs, docstring_fault, undocumented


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


def test_the_index_links_to_every_page():
    readme, *pages = PAGES
    index = readme.parent / "docs" / "README.md"
    assert "](docs/README.md)" in readme.read_text("utf-8")
    assert [page.name for page in pages if page != index and f"]({page.name})" not in index.read_text("utf-8")] == []


def test_every_public_module_is_on_the_api_page():
    modules = [module.name for module in pkgutil.iter_modules(spacecodec.__path__) if module.name[0] != "_"]
    assert "vector" in modules
    assert [name for name in modules if f"`spacecodec.{name}`" not in API] == []


@pytest.mark.parametrize("module", ["", ".vector", ".wrappers", ".replay", ".pettingzoo", ".aio", ".evaluation"])
def test_every_public_name_is_documented(module):
    assert undocumented(f"spacecodec{module}") == []


@pytest.mark.parametrize("name", ["make_vec", "call_each", "step_seconds", "max_restarts", "kwargs_list"])
def test_a_name_that_is_missing_from_the_api_page_is_noticed(name):
    gaps = undocumented("spacecodec.vector", API.replace(name, "other"))
    assert {gap.split()[0] for gap in gaps} == {name}


@pytest.mark.parametrize(
    ("docstring", "fault"),
    [
        (None, "has no docstring"),
        ("", "has no docstring"),
        ("one two three four five", "has a docstring that does not open with whole sentences"),
        ("Makes blank slots for the values of", "has a docstring that does not open with whole sentences"),
        ("This is the function that allocates a buffer.", "has a docstring that says little more than its name"),
        ("Makes blank slots. TODO: say more.", "has a placeholder in its docstring"),
        ("Makes `n` blank slots in memory.", "has a docstring that leaves out memory, ragged_bytes"),
        ("Makes as many slots as `leaves` has.", "has a docstring that leaves out n, memory, ragged_bytes"),
    ],
)
def test_a_weak_docstring_is_noticed(docstring, fault, monkeypatch):
    monkeypatch.setattr(spacecodec.allocate, "__doc__", docstring)
    assert f"allocate of allocate {fault}" in undocumented("spacecodec")


def test_a_docstring_that_was_taken_from_gymnasium_is_noticed():
    class Copied(VectorEnv):
        __doc__ = VectorEnv.__doc__

        @functools.wraps(VectorEnv.render)
        def render(self): ...

    assert docstring_fault("Copied", Copied, sys.modules[__name__]) == "has another library's docstring"
    assert docstring_fault("render", Copied.render, Copied) == "has another library's docstring"


def test_a_field_is_documented_only_if_its_class_names_it():
    class Pair(NamedTuple):
        """Two numbers, of which `low` is the smaller."""

        low: int
        high: int

    assert docstring_fault("low", Pair.low, Pair) is None
    assert docstring_fault("high", Pair.high, Pair) == "has no docstring"
