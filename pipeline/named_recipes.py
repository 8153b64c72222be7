"""Makes a recipe's saved states name its call and not its steps, so that recipes can be rebuilt freely."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from viewgrain.core.options import checked
from viewgrain.pipeline.settings import Describer, Settings, are_alike

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A state has entries of their own for these.
_OF_THE_STREAM = "source", "train", "seed"


def named(recipe: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps a function that returns a `vg.stream`, and checks its options.

    Defaults are left out of the name, so that a new option changes no state.
    """
    parameters, build = (signature := inspect.signature(recipe)).parameters, checked(recipe)

    @functools.wraps(recipe)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        ds: Any = build(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        given = {name: value for name, value in given.items() if name not in _OF_THE_STREAM}
        kept = (name for name, value in given.items() if not are_alike(value, parameters[name].default))
        describe = Describer(ds.records)
        text = describe.call(recipe.__name__, {name: given[name] for name in sorted(kept)})
        ds.settings = Settings(text, describe.sources)
        return ds  # type: ignore[no-any-return]

    call.__module__ = "viewgrain.recipes"  # Where pickle finds it.
    return call
