import re
import shutil
import subprocess
import sys

import pytest

import viewgrain as vg
from support import ROOT

PAGES, TUTORIAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ROOT / "docs/tutorial.md"


def test_the_manual_names_every_public_name():
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    modules = vg, vg.transforms, vg.transforms.pose, vg.recipes, vg.grain_sources
    assert [name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_the_examples_run(page, pictures, scenes, poses, tmp_path, monkeypatch):
    shutil.copytree(pictures, tmp_path / "photos")
    shutil.copytree(scenes, tmp_path / "renders")
    shutil.copytree(poses, tmp_path / "poses")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, namespace)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    def words(text):
        return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in text.split()]

    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    code, shown = (re.findall(rf"```{kind}\n(.*?)```", TUTORIAL.read_text(), re.DOTALL) for kind in ("python", "text"))
    run = subprocess.run([sys.executable, "-c", "\n".join(code)], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    # A loss is printed to two decimals, and may round the other way with another JAX.
    assert words(run.stdout) == pytest.approx(words("".join(shown)), abs=0.011)


@pytest.mark.slow
def test_each_call_in_the_readmes_table_makes_a_batch(tmp_path):
    kinds = {"latents": "latents", "pose": "poses", "objects": "sprites"}
    kinds |= dict.fromkeys(["classification", "multi_crop", "diffusion"], "photos")
    calls = re.findall(r"\| `(vg\.recipes\.(\w+)\(.*?\))`", (ROOT / "README.md").read_text())
    assert {name for _, name in calls} == set(vg.recipes.__all__) - {"camera_vectors"}
    for call, name in calls:
        kind = kinds.get(name, "renders")
        path = ROOT / "tests/stored/movi/movi_e" if "savi" in call else vg.sample_data(kind, tmp_path / kind)
        ds = eval(call, {"vg": vg, "source": vg.open(path)})
        assert next(iter(vg.batches(ds, 2, workers=0)))["valid"].tolist() == [True, True], call
