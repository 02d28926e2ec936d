"""Builds the Cython modules. Everything else is in pyproject.toml.

SPACECODEC_PORTABLE=1 selects the POSIX code that macOS uses, on any system.
SPACECODEC_SANITIZE=1 builds with AddressSanitizer and UBSan.
"""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

JOBS = min(os.cpu_count() or 1, 8)
macros = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
compile_args, link_args = ["-O2", "-g0", "-fno-plt"], []
if os.environ.get("SPACECODEC_PORTABLE") == "1":
    macros.append(("SPACECODEC_PORTABLE", "1"))
if os.environ.get("SPACECODEC_SANITIZE") == "1":
    link_args = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    compile_args = ["-O1", "-g", "-fno-wrapv", *link_args]

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), "spacecodec/_os"],
        depends=["spacecodec/_os/platform.h", "spacecodec/_os/owner.h"],
        define_macros=macros,
        extra_compile_args=compile_args,
        extra_link_args=link_args,
    )
    for source in sorted(Path("spacecodec").rglob("*.pyx"))
]
directives = {
    "language_level": 3,
    "auto_pickle": False,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
}

if __name__ == "__main__":
    setup(
        ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=directives, nthreads=JOBS),
        options={"build_ext": {"parallel": JOBS}},
    )
