import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import surface

import viewgrain as vg
from support import ROOT, write_files

FOLDERS = ["api", "conversion", "core", "grain_sources", "pipeline", "transforms"]


def test_the_wheel_holds_every_source_file(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    sources = {f"viewgrain/{path.relative_to(tmp_path)}".replace("/api/", "/") for path in tmp_path.rglob("*.py")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == sources | {"viewgrain/py.typed"}


@pytest.mark.parametrize(
    ("file", "line", "status"),
    [
        ("transforms/x.py", "from viewgrain.core import view", 0),
        ("transforms/x.py", "from viewgrain.grain_sources.source import Source", 1),
        ("core/x.py", "from viewgrain import transforms", 1),
        ("pipeline/x.py", "import viewgrain", 1),
        ("core/x.py", "from ..pipeline import stream", 1),
    ],
)
def test_the_import_order_check(tmp_path, file, line, status):
    command = [sys.executable, ROOT / ".ci/import_order.py", write_files(tmp_path, {file: line})]
    assert subprocess.run(command, capture_output=True).returncode == status


def test_every_public_name_resolves():
    for module in (vg, vg.transforms, vg.transforms.pose, vg.recipes, vg.grain_sources):
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    """A line may gain an optional argument at its end, and lines may be added. Nothing released may go or change."""
    assert surface.text().splitlines() == (ROOT / "tests/surface.txt").read_text().splitlines()


def test_the_manual_names_every_public_name():
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    modules = vg, vg.transforms, vg.transforms.pose, vg.recipes, vg.grain_sources
    assert [name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_links_and_examples(page, pictures, scenes, poses, tmp_path, monkeypatch):
    text = page.read_text()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    shutil.copytree(pictures, tmp_path / "photos")
    shutil.copytree(scenes, tmp_path / "renders")
    shutil.copytree(poses, tmp_path / "poses")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, namespace)
