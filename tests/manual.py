"""What the manual holds. `python -m tests.manual FOLDER` writes its Python blocks there, as a package for mypy."""

import importlib
import inspect
import pydoc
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

# Arguments that need no explaining: their names say it, or they mean the same everywhere.
FAMILIAR = {"env", "envs", "env_fns", "env_ids", "actions", "observations", "reward", "rewards", "infos", "steps"}
FAMILIAR |= {"seed", "options", "timeout", "space", "obs", "batch", "buf", "name", "attr_name", "value", "values"}
FAMILIAR |= {"message", "state"}
FILLER = re.compile(r"(an?|and|are|as|for|from|get|in|is|it|of|or|return|set|that|the|this|to|with|method|function)s?")
PLACEHOLDER = re.compile(r"\b(todo|fixme|tbd|xxx|lorem|docstring|undocumented)\b", re.I)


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
    """What the API page lacks of a module's names, their members and their arguments, and what their docstrings do."""
    module = importlib.import_module(module_name)
    section = api.partition(f"\n## `{module_name}`\n")[2].partition("\n## ")[0]
    gaps = [f"{name} is not in its section" for name in module.__all__ if name not in words_of_code(section)]
    words = words_of_code(api)
    for name in module.__all__:
        for label, value in [(name, getattr(module, name)), *members(getattr(module, name))]:
            gaps += [f"{word} of {name} is not on the page" for word in [label, *arguments(value)] if word not in words]
            if fault := docstring_fault(label, value, module if label == name else getattr(module, name)):
                gaps.append(f"{label} of {name} {fault}")
    return gaps


def docstring_fault(name, value, owner):
    """Why `help` is of little use for this member of a class or a module, or None."""
    text = inspect.cleandoc(value.__doc__ or "")
    if text.startswith("Alias for field") or value.__doc__ == type(value).__doc__:  # it has no text of its own
        return None if not callable(value) and mentions(owner.__doc__, name) else "has no docstring"
    foreign = [getattr(base, name, None) for base in getattr(owner, "__mro__", ()) if not is_ours(base)]
    foreign += [base for base in getattr(value, "__mro__", ()) if not is_ours(base)]
    summary = text.partition("\n\n")[0]
    if not text:
        return "has no docstring"
    if text in map(inspect.getdoc, foreign):
        return "has another library's docstring"
    if PLACEHOLDER.search(text):
        return "has a placeholder in its docstring"
    if not re.fullmatch(r"[A-Z`].*\.", summary, re.S):
        return "has a docstring that does not open with whole sentences"
    if len(telling_words(summary) - telling_words(name)) < 3:
        return "has a docstring that says little more than its name"
    texts = " ".join([text, *[cited.__doc__ or "" for cited in citations(text, owner)]])
    missing = [each for each in arguments(value) if each not in FAMILIAR and not mentions(texts, each)]
    return f"has a docstring that leaves out {', '.join(missing)}" if missing else None


def telling_words(text):
    """An expression counts as one word, and a name as its parts."""
    words = map(str.lower, re.findall(r"`[^`]*[^\w`][^`]*`|[A-Z]?[a-z]+", text))
    return {word.removesuffix("s") for word in words if not FILLER.fullmatch(word)}


def mentions(text, name):
    """As code, or as an entry under "Args:" or "Attributes:"."""
    return name in words_of_code(text or "") or bool(re.search(rf"^ +(\w+, )*{name}(, \w+)*:", text or "", re.M))


def citations(text, owner):
    """What a docstring names of its own class or module, or by a full name. It may leave shared arguments to those."""
    for name in re.findall(r"`([\w.]+)`", text):
        cited = pydoc.locate(name) if name.startswith("spacecodec.") else getattr(owner, name, None)
        if callable(cited):
            yield cited


def is_ours(value):
    return getattr(value, "__module__", "").startswith("spacecodec")


def members(cls):
    """The public methods and properties that we wrote. Those of another library's base are in its own manual."""
    found = {name: (base, value) for base in getattr(cls, "__mro__", ())[::-1] for name, value in vars(base).items()}
    return [
        (name, value)
        for name, (base, value) in found.items()
        if name[0] != "_" and is_ours(base) and (callable(value) or hasattr(value, "__get__"))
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
