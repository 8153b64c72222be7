"""Runs the `>>>` examples in the source. They start in an empty folder, with `import viewgrain as vg` done."""

import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import viewgrain as vg
from viewgrain.pipeline.batches import BatchIterator


def modules_with_examples():
    package = Path(vg.__file__).parent
    for file in sorted(package.rglob("*.py")):
        if ">>> " in file.read_text():
            yield ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")


def test_the_main_calls_and_every_recipe_have_an_example():
    calls = [getattr(vg, name) for name in vg.__all__] + [getattr(vg.recipes, name) for name in vg.recipes.__all__]
    assert [call.__name__ for call in calls if inspect.isfunction(call) and ">>> " not in call.__doc__] == []


def test_the_iterator_documents_its_methods():
    methods = [method for name, method in vars(BatchIterator).items() if name[0] != "_"]
    assert methods
    assert all(each.__doc__ for each in (BatchIterator, *methods))


@pytest.mark.slow
@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_print_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={"vg": vg}):
        runner.run(example)
    assert runner.tries
    assert not runner.failures
