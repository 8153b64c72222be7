"""Lists what users may rely on. After adding to that: `python tests/surface.py > tests/surface.txt`."""

import argparse
import inspect
import re

import viewgrain as vg
from viewgrain.commands import cli
from viewgrain.core.fields.field import Field
from viewgrain.grain_sources.catalog import Catalog
from viewgrain.grain_sources.layouts import registry
from viewgrain.grain_sources.records.converted import open_converted
from viewgrain.grain_sources.stores.store import Store
from viewgrain.pipeline.batches import Batches, BatchIterator

# These serve the package's own machinery, and may change.
INTERNAL = {
    "warped",
    "depths",
    "once",
    "outline",
    "folder",
    "container",
    "manifest",
    "record_keys",
    "is_amended",
    "handle",
    "damage",
    "stamp",
}
INTERNAL |= {"markers", "matching", "used", "header", "inputs", "is_foreign", "slow_columns", "shards", "doubled"}
INTERNAL |= {"storage_order", "known_size", "main_raster", "of", "all_warnings", "checks", "corrections"}
INTERNAL |= {"split_was_named", "roles_in_whole", "count_absent", "mark", "adjusted", "mask_type", "head"}
INTERNAL |= {"distinct", "each", "parts", "rekeyed", "taken", "stores_mirrors", "is_remote", "by_folder", "pass_over"}
INTERNAL |= {"cached_from_files", "every_file", "holding", "in_encoding", "read_at"}
# So do a field's members, but for these.
OF_FIELDS = {"background", "data", "exif", "origin", "scale", "size", "xy", "xyxy"}
OF_FIELDS |= {"K", "camera_from_world", "distortion", "project", "unproject", "world_from_camera"}


def signature(function, skip=0):
    """Without annotations, which each Python prints differently."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    hidden = INTERNAL if function is Catalog.__init__ else {"wanted_splits"}
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name not in hidden]))


def members(title, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("viewgrain")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}
    if issubclass(cls, Store):
        names -= {"origin", "read_rows"}
    if cls is vg.Batch:
        names -= {"arrays", "sizes"}
    shown = {"KIND", "arrays", "from_stored", "moved", "to_stored"} if cls is Field else OF_FIELDS
    for name in sorted(names & shown if issubclass(cls, Field) else names - INTERNAL):
        value = inspect.getattr_static(cls, name, None)
        yield f"{title}.{name}" + (signature(value, 1) if inspect.isfunction(value) else "")


def names_in(module):
    for name in module.__all__:
        value, title = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names_in(value)
        elif inspect.isclass(value):
            yield title + (
                ""
                if inspect.isabstract(value)
                else signature(value.__new__ if issubclass(value, tuple) else value.__init__, 1)
            )
            yield from () if "transforms" in title and name != "Mesh" else members(title, value)
        else:
            yield title + signature(value)


def commands():
    (group,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in group.choices.items():
        words = (word for action in parser._actions[1:] for word in action.option_strings or [action.metavar])
        yield f"viewgrain {name} {' '.join(words)}"


def lines():
    yield from names_in(vg)
    yield from members("batches", Batches)
    yield from members("iterator", BatchIterator)
    readers = {each.name: each.open for each in registry.built_in().values() if each.open}
    for name, reader in sorted((readers | {"converted": open_converted}).items()):
        yield f"options of {name}: {signature(reader, 1)}"
    yield from commands()


def text():
    return re.sub(r"np\.\w+\(([^()]*)\)", r"\1", "\n".join(lines()))


if __name__ == "__main__":
    print(text())
