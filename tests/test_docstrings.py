"""Runs the `>>>` examples in the source. They start in an empty folder, with `import viewgrain as vg` done."""

import doctest
import importlib
from pathlib import Path

import pytest

import viewgrain as vg


def modules_with_examples():
    package = Path(vg.__file__).parent
    for file in sorted(package.rglob("*.py")):
        if ">>> " in file.read_text():
            yield ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_print_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={"vg": vg}):
        runner.run(example)
    assert runner.tries
    assert not runner.failures
