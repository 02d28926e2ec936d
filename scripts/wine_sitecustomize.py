"""Serves the modules that nearly every test's workers import from one file. Run as a program, it writes that file.

Under Wine each module costs several calls to its server, which would be most of the time that a worker takes to start.
"""

import marshal
import mmap
import sys
from _frozen_importlib_external import SourceFileLoader, spec_from_file_location

BUNDLE = f"{sys.prefix}/modules.bundle"
WANTED = "cloudpickle gymnasium hypothesis.stateful multiprocessing.spawn numpy.random psutil pytest spacecodec.vector"


class Bundled(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in index and index[name][0].startswith(tuple(path or [""])):
            return spec_from_file_location(name, index[name][0], loader=cls(name, index[name][0]))
        return None

    def get_code(self, name):
        return marshal.loads(data[slice(*index[name][1:])])


def write():
    """`spacecodec` itself stays out, as one test imports another copy of it."""
    for name in WANTED.split():
        __import__(name)
    with open(BUNDLE, "wb") as file:
        for name, module in sys.modules.items():
            loader = getattr(module, "__loader__", None)
            if type(loader) is SourceFileLoader and loader.name == name not in ("__main__", "spacecodec"):
                start = file.tell()
                index[name] = loader.path, start, start + file.write(marshal.dumps(loader.get_code(name)))
        start = file.tell()
        file.write(marshal.dumps(index) + start.to_bytes(8))


index = {}
if __name__ == "__main__":
    write()
else:
    with open(BUNDLE, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    index = marshal.loads(data[int.from_bytes(data[-8:]) : -8])
    sys.meta_path.insert(0, Bundled)
