"""Builds the Cython modules. Everything else is in pyproject.toml.

SPACECODEC_PORTABLE=1 selects the code that macOS uses, on Linux too.
SPACECODEC_SANITIZE=1 builds with AddressSanitizer and UBSan, and SPACECODEC_SANITIZE=thread with ThreadSanitizer.
SPACECODEC_UNOPTIMIZED=1 builds sooner, for checks that time nothing.
CYTHON_CACHE_DIR names a folder in which Cython keeps its results for other builds.
"""

import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

JOBS = min(os.cpu_count() or 1, 8)
HEADERS = sorted(path.as_posix() for path in Path("spacecodec/_os").glob("*.h"))


class Build(build_ext):
    def run(self) -> None:
        """Cython runs here and not before `setup`, so that an sdist or the metadata need not wait for it."""
        options = {"compiler_directives": directives, "nthreads": JOBS, "cache": os.environ.get("CYTHON_CACHE_DIR")}
        translated = cythonize(self.extensions, build_dir="build/cython", **options)
        for extension, result in zip(self.extensions, translated, strict=True):
            extension.sources = result.sources
            if any(Path(name).name == "platform.h" for name in result.depends):
                extension.depends = HEADERS  # Cython does not look into it
        super().run()

    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type != "msvc":
            extension.extra_compile_args, extension.extra_link_args = gcc_flags()
        super().build_extension(extension)


def gcc_flags() -> tuple[list[str], list[str]]:
    """For compiling and for linking. A fused multiply-add would round differently from NumPy."""
    is_optimized = os.environ.get("SPACECODEC_UNOPTIMIZED") != "1"
    if kinds := {"1": "address,undefined", "thread": "thread"}.get(os.environ.get("SPACECODEC_SANITIZE", "")):
        sanitizers = [f"-fsanitize={kinds}", "-fno-sanitize-recover=all"]
        return ["-O1" if is_optimized else "-O0", "-g1", "-fno-wrapv", "-ffp-contract=off", *sanitizers], sanitizers
    level = "-O2" if is_optimized else "-O0"
    return [level, "-g0", "-ffp-contract=off", *(["-fno-plt"] if sys.platform == "linux" else [])], []


macros = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
if os.environ.get("SPACECODEC_PORTABLE") == "1":
    macros.append(("SPACECODEC_PORTABLE", "1"))

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [source.as_posix()],
        include_dirs=[numpy.get_include(), "spacecodec/_os"],
        define_macros=macros,
        libraries=["ws2_32"] if sys.platform == "win32" else [],
    )
    for source in sorted(Path("spacecodec").rglob("*.pyx"))
]
directives = {
    "language_level": 3,
    "auto_pickle": False,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "freethreading_compatible": True,
}

if __name__ == "__main__":
    setup(ext_modules=extensions, cmdclass={"build_ext": Build}, options={"build_ext": {"parallel": JOBS}})
