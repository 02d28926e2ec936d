"""Imports and cimports run downward only, lazy ones too, and none reaches into what another folder keeps private."""

import re

import pytest

from tests.helpers import ROOT, run_python

PACKAGE = ROOT / "spacecodec"

# From the top. A room may use itself and the rooms on later lines. "" is the package's own __init__.
LAYERS = [
    ["__main__"],
    ["_cli"],
    ["sb3", "ray", "pettingzoo", "tianshou", "aio"],
    ["replay", "evaluation"],
    ["wrappers"],
    ["_extras"],
    ["vector"],
    ["_engine"],  # the door
    ["_engine.backends"],
    ["_engine.parent"],
    ["_engine.worker"],
    ["_engine.transport"],
    ["_engine.protocol"],
    ["", "api"],
    ["_codec"],
    ["_os"],
    ["_wire"],
    ["errors"],  # public, but every room raises these
]
DEPTHS = {room: depth for depth, rooms in enumerate(LAYERS) for room in rooms}

STATEMENT = re.compile(r"^[ \t]*(?:from\s+(\S+)\s+)?c?import\s+(\([^)]*\)|.*)", re.M)


def names_used(source, package):
    """The dotted names within spacecodec that a source imports, as lists."""
    for origin, names in STATEMENT.findall(source):
        if origin.startswith("."):
            levels = len(origin) - len(origin.lstrip("."))
            origin = ".".join([*package[: len(package) - levels + 1], origin[levels:]])
        for name in re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", re.sub("#.*", "", names)):
            top, *parts = filter(None, f"{origin}.{name}".split("."))
            if top == "spacecodec":
                yield parts


def room_of(parts):
    return next(room for room in (".".join(parts[:2]), ".".join(parts[:1]), "") if room in DEPTHS)


def faults(path, source):
    """The rooms that the file at `path`, within the package, uses in a way that it may not."""
    own = room_of(path.split(".")[0].split("/"))
    found = set()
    for parts in names_used(source, ["spacecodec", *path.split("/")[:-1]]):
        room = room_of(parts)
        is_private = any(re.match("_[^_]", part) for part in parts[len(room.split(".")) :])
        goes_round_the_door = parts[:1] == ["_engine"] and not own.startswith("_engine") and is_inside_engine(parts)
        if room != own and (DEPTHS[room] <= DEPTHS[own] or is_private or goes_round_the_door):
            found.add(room)
    return found


def is_inside_engine(parts):
    return len(parts) > 2 or any((PACKAGE / "_engine").glob(f"{parts[-1]}*"))


def test_every_import_and_cimport_keeps_to_the_layers():
    files = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd")]
    found = {path: faults(path.relative_to(PACKAGE).as_posix(), path.read_text()) for path in files}
    assert PACKAGE / "_codec" / "node.pxd" in found
    assert {path: rooms for path, rooms in found.items() if rooms} == {}


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("spacecodec", "spacecodec._engine"),
        ("spacecodec.vector", "spacecodec.wrappers"),
        ("spacecodec.wrappers", "ray"),
        ("spacecodec.wrappers", "spacecodec.replay"),
    ],
)
def test_nobody_pays_for_what_they_do_not_import(module, absent):
    assert run_python("-c", f"import sys, {module}; print({absent!r} in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize(
    ("source", "rooms"),
    [
        ("from spacecodec.vector._make import make_vec", {"vector"}),
        ("def late():\n    from spacecodec.wrappers import _state", {"wrappers"}),
        ("from spacecodec._engine.parent.rows cimport Rows", {"_engine.parent"}),
        ("from spacecodec._engine import launch", {"_engine"}),
        ("from spacecodec._engine.launch import Options", {"_engine"}),
        ("from spacecodec.pettingzoo import AgentsAsEnvs", {"pettingzoo"}),
        ("from spacecodec._engine cimport Rows\nfrom spacecodec.sb3 import _calls", set()),
    ],
)
def test_an_adapter_may_use_neither_private_modules_nor_the_inside_of_the_engine(source, rooms):
    assert faults("sb3/_driver.py", source) == rooms


@pytest.mark.parametrize(
    ("source", "rooms"),
    [
        ("from spacecodec._codec.node cimport Tree", {"_codec"}),
        ("cimport spacecodec.api", {"api"}),
        ("def late():\n    import os, spacecodec.vector as vector", {"vector"}),
        ("from spacecodec import (\n    errors,  # fine\n    sb3,\n)", {"sb3"}),
        ("from spacecodec import read", {""}),
        ("import spacecodec", {""}),
        ("from spacecodec._engine.parent import table", {"_engine.parent"}),
        ("from .._codec import node", {"_codec"}),
        ("from .. cimport api", {"api"}),
        ("from . import cores\nfrom spacecodec._wire.values cimport copy\nimport ray", set()),
    ],
)
def test_each_spelling_of_an_upward_import_is_seen(source, rooms):
    assert faults("_os/platform.pyx", source) == rooms
