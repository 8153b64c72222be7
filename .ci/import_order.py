"""Checks that each folder imports only from the folders above it in docs/architecture.md."""

import ast
import sys
from pathlib import Path

MAY_IMPORT = {
    "core": set(),
    "meshes": {"core"},
    "processes": {"core"},
    "grain_sources": {"core", "meshes"},
    "transforms": {"core", "meshes"},
    "conversion": {"core", "meshes", "processes", "grain_sources", "transforms"},
    "pipeline": {"core", "meshes", "processes", "grain_sources", "transforms", "conversion"},
    "api": {"core", "meshes", "processes", "grain_sources", "transforms", "conversion", "pipeline"},
}


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
    return []


def faults(root):
    for folder, allowed in MAY_IMPORT.items():
        for path in sorted((root / folder).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                for module in imported_modules(node):
                    package, part, *_ = [*module.split("."), ""]
                    target = part if part in MAY_IMPORT else "api"
                    if not package:
                        yield f"{path}:{node.lineno}: use an absolute import"
                    elif package == "viewgrain" and target not in allowed | {folder}:
                        yield f"{path}:{node.lineno}: {folder}/ must not import {target}/"


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
    print("\n".join(found) or "Import order is right.")
    sys.exit(bool(found))
