"""What the manual holds. `python -m tests.manual FOLDER` writes its Python blocks there, as a package for mypy."""

import importlib
import inspect
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GROUPS = {"trainers": "rllib|rl_zoo3|lerobot|torchrl|skrl", "ray": "import ray", "frameworks": "sb3|torch|jax|tianshou"}
NEEDS = {"games": "ale_py|minigrid|mpe2", "a fork server": "forkserver", "signals between processes": "SIGUSR1"}
API = (ROOT / "docs" / "api.md").read_text("utf-8")


def blocks():
    for page in PAGES:
        for number, block in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1):
            yield f"{page.stem}-{number}", block


def doc_programs(wanted):
    """The Python blocks that need the `wanted` group of packages, as test parameters."""
    programs = []
    for name, block in blocks():
        if next((group for group, signs in GROUPS.items() if re.search(signs, block)), None) == wanted:
            marks = [pytest.mark.needs(need) for need, signs in NEEDS.items() if re.search(signs, block)]
            programs.append(pytest.param(block, id=name, marks=marks))
    return programs


def undocumented(module_name, api=API):
    """What the API page lacks of a module's names, their members and their arguments, and which lack a docstring."""
    module = importlib.import_module(module_name)
    section = api.partition(f"\n## `{module_name}`\n")[2].partition("\n## ")[0]
    gaps = [f"{name} is not in its section" for name in module.__all__ if name not in words_of_code(section)]
    words = words_of_code(api)
    for name in module.__all__:
        for label, value in [(name, getattr(module, name)), *members(getattr(module, name))]:
            gaps += [f"{word} of {name} is not on the page" for word in [label, *arguments(value)] if word not in words]
            if len((value.__doc__ or "").split()) < 5:
                gaps.append(f"{label} of {name} has no useful docstring")
    return gaps


def is_ours(value):
    return getattr(value, "__module__", "").startswith("spacecodec")


def members(cls):
    """The public methods and properties that we wrote. Those of another library's base are in its own manual."""
    found = {name: (base, value) for base in getattr(cls, "__mro__", ())[::-1] for name, value in vars(base).items()}
    return [
        (name, value)
        for name, (base, value) in found.items()
        if name[0] != "_" and is_ours(base) and (callable(value) or inspect.isdatadescriptor(value))
    ]


def arguments(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not (callable(function) and is_ours(function)):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.name != "self" and "VAR" not in each.kind.name]


def words_of_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.S)))))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, block in [("__init__", ""), *blocks()]:
        (folder / f"{name.replace('-', '_')}.py").write_text(block, "utf-8")
