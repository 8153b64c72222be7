import json
import re
import shutil
import subprocess
import sys

import pytest

import viewgrain as vg
from support import ROOT

PAGES, TUTORIAL = (
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))],
    ROOT / "docs/tutorial.md",
)


def blocks(page, kind="python"):
    return re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL)


def rewritten_examples():
    """The examples of release 0.2, for each page whose examples are not today's."""
    today = {page.name: blocks(page) for page in PAGES}
    pages = json.loads((ROOT / "tests/stored/release_0_2/manual.json").read_text())
    released = {name: ["\n".join(lines) + "\n" for lines in examples] for name, examples in pages.items()}
    # This asserts flow for frames that it does not join. CHANGELOG.md has the correction.
    released["video.md"] = [text.replace('["flow"] == 0.5', '["flow"] == 1') for text in released["video.md"]]
    return {name: examples for name, examples in released.items() if examples != today.get(name)}


REWRITTEN = rewritten_examples()


@pytest.fixture
def run_examples(pictures, scenes, poses, tmp_path, monkeypatch):
    """Runs a page's examples in order, beside the folders that they name."""

    def run(examples):
        shutil.copytree(pictures, tmp_path / "photos")
        shutil.copytree(scenes, tmp_path / "renders")
        shutil.copytree(poses, tmp_path / "poses")
        monkeypatch.chdir(tmp_path)
        namespace = {}
        for example in examples:
            exec(example, namespace)

    return run


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    """Runs examples as a script in an empty folder, on one device, and returns what they print."""

    def run(examples):
        monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
        script = subprocess.run(
            [sys.executable, "-c", "\n".join(examples)], cwd=tmp_path, capture_output=True, text=True
        )
        assert script.returncode == 0, script.stderr
        return script.stdout

    return run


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
def test_the_examples_run(page, run_examples):
    run_examples(blocks(page))


@pytest.mark.slow
@pytest.mark.parametrize("name", REWRITTEN)
def test_the_examples_of_the_release_still_run(name, run_examples, run_tutorial):
    (run_tutorial if name == TUTORIAL.name else run_examples)(REWRITTEN[name])


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(run_tutorial):
    def words(text):
        return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in text.split()]

    # A loss is printed to two decimals, and may round the other way with another JAX.
    assert words(run_tutorial(blocks(TUTORIAL))) == pytest.approx(words("".join(blocks(TUTORIAL, "text"))), abs=0.011)


@pytest.mark.slow
def test_each_call_in_the_readmes_table_makes_a_batch(tmp_path):
    kinds = {"latents": "latents", "pose": "poses", "objects": "sprites"}
    kinds |= {"detection": "shapes", "segmentation": "class_masks"}
    kinds |= dict.fromkeys(["classification", "multi_crop", "diffusion"], "photos")
    calls = re.findall(r"\| `(vg\.recipes\.(\w+)\(.*?\))`", (ROOT / "README.md").read_text())
    assert {name for _, name in calls} == set(vg.recipes.__all__) - {"camera_vectors"}
    for call, name in calls:
        kind = kinds.get(name, "renders")
        path = ROOT / "tests/stored/movi/movi_e" if "savi" in call else vg.sample_data(kind, tmp_path / kind)
        ds = eval(call, {"vg": vg, "source": vg.open(path)})
        assert next(iter(vg.batches(ds, 2, workers=0)))["valid"].tolist() == [True, True], call
