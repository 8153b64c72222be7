"""Setuptools' backend, which also asks for Zig's C compiler on a machine that has no other."""

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

import build_kernels


def _compiler_requirements():
    return [] if build_kernels.system_compiler() else ["ziglang>=0.13"]


def get_requires_for_build_wheel(config_settings=None):
    return build_meta.get_requires_for_build_wheel(config_settings) + _compiler_requirements()


def get_requires_for_build_editable(config_settings=None):
    return build_meta.get_requires_for_build_editable(config_settings) + _compiler_requirements()
