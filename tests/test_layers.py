"""Imports and cimports run downward only."""

import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "spacecodec"

# From the top. A room may use itself and the rooms on later lines. "" is the package's own __init__.
LAYERS = [
    ["__main__"],
    ["_cli"],
    ["sb3", "ray", "pettingzoo", "tianshou"],
    ["_extras"],
    ["wrappers"],
    ["vector"],
    ["_engine.backends"],
    ["_engine.parent"],
    ["_engine.worker"],
    ["_engine.transport"],
    ["_engine.protocol"],
    ["_engine"],
    ["", "api"],
    ["_codec"],
    ["_os"],
    ["_wire"],
    ["errors"],  # public, but every room raises these
]
DEPTHS = {room: depth for depth, rooms in enumerate(LAYERS) for room in rooms}

STATEMENT = re.compile(r"^[ \t]*(?:from\s+(\S+)\s+)?c?import\s+(\([^)]*\)|.*)", re.M)


def rooms_used(source, package):
    for origin, names in STATEMENT.findall(source):
        if origin.startswith("."):
            levels = len(origin) - len(origin.lstrip("."))
            origin = ".".join([*package[: len(package) - levels + 1], origin[levels:]])
        for name in re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", re.sub("#.*", "", names)):
            top, *parts = filter(None, f"{origin}.{name}".split("."))
            if top == "spacecodec":
                yield room_of(parts)


def room_of(parts):
    return next(room for room in (".".join(parts[:2]), ".".join(parts[:1]), "") if room in DEPTHS)


def upward(path, source):
    """The rooms that the file at `path`, within the package, uses and may not."""
    own = room_of(path.split(".")[0].split("/"))
    used = rooms_used(source, ["spacecodec", *path.split("/")[:-1]])
    return {room for room in used if room != own and DEPTHS[room] <= DEPTHS[own]}


def test_no_import_or_cimport_runs_upward():
    files = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd")]
    found = {path: upward(path.relative_to(PACKAGE).as_posix(), path.read_text()) for path in files}
    assert PACKAGE / "_codec" / "node.pxd" in found
    assert {path: rooms for path, rooms in found.items() if rooms} == {}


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
    assert upward("_os/memory.pyx", source) == rooms
