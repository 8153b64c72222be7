import importlib
import sys
from pathlib import Path

import viewgrain as vg
from support import ROOT

if ROOT in Path(vg.__file__).resolve().parents:
    raise SystemExit("This is the working tree's viewgrain. Put the release first on PYTHONPATH.")
release = importlib.import_module(f"released.release_{sys.argv[1]}").RELEASE
for name, write in importlib.import_module(f"released.data_{sys.argv[1]}").WRITERS.items():
    if not (release.folder / "data" / name).exists():
        write(release.folder / "data" / name)
release.record()
