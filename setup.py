"""Adds the pixel kernels to the package that pyproject.toml describes."""

import platform
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from build_kernels import LIBRARY, NATIVE, compile_library


class WithLibrary(Distribution):
    def has_ext_modules(self):
        return True


class BuildLibrary(build_ext):
    """The library is no Python extension, so it needs neither Python's headers nor its compiler's flags."""

    def packaged(self):
        return Path(self.build_lib, "viewgrain", "core", "native", LIBRARY)

    def run(self):
        compile_library(NATIVE if self.editable_mode else self.packaged().parent)

    def get_source_files(self):
        return [f"core/native/{path.name}" for path in sorted(NATIVE.glob("*.[ch]"))]

    def get_outputs(self):
        return [str(self.packaged())]

    def get_output_mapping(self):
        return {str(self.packaged()): f"core/native/{LIBRARY}"} if self.editable_mode else {}


class WheelForAnyPython(bdist_wheel):
    def get_tag(self):
        # A universal Python on macOS still gets a library for one processor.
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


setup(distclass=WithLibrary, cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython})
