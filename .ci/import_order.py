"""Checks the rules of docs/architecture.md on who may import what."""

import ast
import sys
from pathlib import Path

# A part imports only from itself and from rows above its own. The longest prefix of a module's name is its part.
ROWS = [
    ["core"],
    ["meshes", "processes"],
    ["grain_sources.diagnostics"],
    ["grain_sources.catalog", "grain_sources.digests"],
    ["grain_sources.files"],
    ["grain_sources.stores"],
    [f"grain_sources.{name}" for name in ("sizes", "source", "selection", "wrappers", "corrections")],
    ["grain_sources.records"],
    ["grain_sources.layouts"],
    ["grain_sources", "transforms"],
    ["conversion"],
    ["pipeline"],
    ["api", "pipeline.recipes"],
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row}
PUBLIC = {"viewgrain", "viewgrain.transforms", "viewgrain.transforms.pose", "viewgrain.grain_sources"}


def part_of(module):
    names = module.split(".")[1:]
    return next((part for part in (".".join(names[:2]), ".".join(names[:1])) if part in ROW_OF), "api")


def imports(tree):
    """Each import's line, module, and the name taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, "." * node.level + (node.module or ""), alias.name) for alias in node.names)


def fault(own, module, name):
    if module.startswith("."):
        return "use an absolute import"
    if module.partition(".")[0] != "viewgrain":
        return None
    target = part_of(f"{module}.{name}")
    if name.startswith("_"):
        return f"{name} is private to {module}"
    if own == "pipeline.recipes":
        is_public = f"{module}.{name}".rstrip(".") in PUBLIC or target == own
        return None if is_public else "a recipe may use only public names"
    is_same_folder = own.partition(".")[0] == target.partition(".")[0]
    if own == "transforms" and target.startswith("grain_sources"):
        return "transforms must not import grain_sources"
    if ROW_OF[target] < ROW_OF[own] or (ROW_OF[target] == ROW_OF[own] and (is_same_folder or own == "api")):
        return None
    return f"{own} must not import {target}"


def private_uses(tree):
    """Attributes with an underscore that are taken from another object, and that this file does not define."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
    own |= {"_replace", "_asdict", "_exit", "_is_gcs_disabled"}  # Other libraries'.
    for node in attributes:
        if node.attr.startswith("_") and not node.attr.endswith("__") and node.attr not in own:
            yield node.lineno, f"{node.attr} is private to another module"


def faults(root):
    for folder in sorted({part.partition(".")[0] for part in ROW_OF}):
        for path in sorted((root / folder).rglob("*.py")):
            own = part_of(".".join(("viewgrain", *path.relative_to(root).with_suffix("").parts)))
            tree = ast.parse(path.read_text(encoding="utf-8"))
            found = [(line, fault(own, module, name)) for line, module, name in imports(tree)]
            yield from (f"{path}:{line}: {text}" for line, text in (*found, *private_uses(tree)) if text)


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
    print("\n".join(found) or "Import order is right.")
    sys.exit(bool(found))
