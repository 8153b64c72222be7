import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import surface

import viewgrain as vg
from support import ROOT, write_files

FOLDERS = ["api", "conversion", "core", "grain_sources", "meshes", "pipeline", "processes", "transforms"]
BUILD_FILES = [
    "pyproject.toml",
    "setup.py",
    "build_backend.py",
    "build_kernels.py",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
]


@pytest.fixture
def clone(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / "clone" / folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def backend(folder, call, **variables):
    """Calls a hook of the build backend, as pip does. The last line of the output is its result."""
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CFLAGS")} | variables
    command = [sys.executable, "-c", f"import build_backend; print(build_backend.{call})"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def result_of(process):
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()[-1]


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_the_source_distribution_builds_a_whole_wheel_for_any_python(clone, tmp_path):
    sources = [path.relative_to(clone) for folder in FOLDERS for path in (clone / folder).rglob("*.py")]
    sdist = clone / "dist" / result_of(backend(clone, "build_sdist('dist')"))
    subprocess.run(["tar", "xf", sdist], cwd=tmp_path, check=True)
    unpacked = tmp_path / sdist.name.removesuffix(".tar.gz")
    assert not list(unpacked.rglob("*.so"))

    name = result_of(backend(unpacked, "build_wheel('dist')", CFLAGS="-O0"))
    assert re.fullmatch(rf"viewgrain-[\d.]+-py3-none-\w+_{platform.machine()}\.whl", name)
    with zipfile.ZipFile(unpacked / "dist" / name) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        library = ctypes.CDLL(wheel.extract("viewgrain/core/native/libkernels.so", tmp_path))
    modules = {f"viewgrain/{path}".replace("/api/", "/") for path in sources}
    assert packed == modules | {"viewgrain/py.typed", "viewgrain/core/native/libkernels.so"}
    assert hasattr(library, "vg_draw_jpeg")
    assert not hasattr(library, "read_header")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_zig_is_asked_for_only_where_no_compiler_works(clone, tmp_path, kind):
    call, broken = f"get_requires_for_build_{kind}()", script(tmp_path / "bin/cc", "exit 1")
    assert "ziglang" in result_of(backend(clone, call, PATH=str(broken.parent)))
    assert "ziglang" not in result_of(backend(clone, call, PATH=f"{broken.parent}:{os.environ['PATH']}"))


def test_zig_is_told_to_compile_for_any_processor(clone, tmp_path):
    write_files(tmp_path, {"site/ziglang/__main__.py": "import sys; sys.exit(' '.join(sys.argv[1:]))"})
    build = backend(clone, "build_wheel('dist')", PATH="", PYTHONPATH=str(tmp_path / "site"))
    assert "cc -mcpu=baseline " in build.stderr


def test_cc_and_cflags_are_respected_and_a_failure_names_its_remedy(clone, tmp_path):
    compiler = script(tmp_path / "compiler", 'echo "called with $@"; exit 1')
    build = backend(clone, "build_wheel('dist')", CC=f"{compiler} --own", CFLAGS="-O1 -ffp-contract=fast")
    assert re.search("called with --own .*-O3 .*-O1 -ffp-contract=fast .*-ffp-contract=off ", build.stdout)
    assert build.returncode == 1
    assert "Install gcc or clang" in build.stderr
    assert "Traceback" not in build.stderr


@pytest.mark.parametrize(
    ("file", "line", "status"),
    [
        ("transforms/x.py", "from viewgrain.core import view", 0),
        ("transforms/x.py", "from viewgrain.grain_sources.source import Source", 1),
        ("core/x.py", "from viewgrain import transforms", 1),
        ("pipeline/x.py", "import viewgrain", 1),
        ("core/x.py", "from ..pipeline import stream", 1),
        ("core/x.py", "from viewgrain.processes import worker", 1),
        ("grain_sources/layouts/x.py", "from viewgrain.grain_sources.records import manifest", 0),
        ("grain_sources/records/x.py", "from viewgrain.grain_sources.layouts import values", 1),
        ("grain_sources/source.py", "from viewgrain.grain_sources.records import manifest", 1),
        ("grain_sources/layouts/x.py", "from viewgrain.grain_sources import opening", 1),
        ("pipeline/recipes/x.py", "from viewgrain import transforms", 0),
        ("pipeline/recipes/x.py", "from viewgrain.core.view import View", 1),
        ("pipeline/x.py", "from viewgrain.core.view import _helper", 1),
        ("pipeline/x.py", "view._fields", 1),
    ],
)
def test_the_import_order_check(tmp_path, file, line, status):
    command = [sys.executable, ROOT / ".ci/import_order.py", write_files(tmp_path, {file: line})]
    assert subprocess.run(command, capture_output=True).returncode == status


def test_every_public_name_resolves():
    for module in (vg, vg.transforms, vg.transforms.pose, vg.recipes, vg.grain_sources):
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    """So that no change goes unnoticed. One that breaks a program needs its upgrade step in CHANGELOG.md."""
    assert surface.text().splitlines() == (ROOT / "tests/surface.txt").read_text().splitlines()
