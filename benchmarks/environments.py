"""The peers' Python environments: one for each file in `peers/`."""

import subprocess
import sys
from pathlib import Path

REQUIREMENTS = Path(__file__).parent / "peers"
# FFCV needs torch, which is gigabytes, so it sees that environment's packages behind its own.
BUILT_ON = {"ffcv": "torch"}


class Absent(Exception):
    """A peer cannot run here. The message says why."""


def python_of(name, root):
    """The interpreter of the environment `name` under `root`, installed first if its requirements are new."""
    folder, wanted = Path(root).absolute() / name, (REQUIREMENTS / f"{name}.txt").read_text()
    python, installed = folder / "bin/python", folder / "installed.txt"
    if installed.exists() and installed.read_text() == wanted:
        return python
    print(f"Installing {name} in {folder}", file=sys.stderr)
    _run(sys.executable, "-m", "venv", folder.resolve())
    if name in BUILT_ON:
        (_packages(python) / "base.pth").write_text(f"{_packages(python_of(BUILT_ON[name], root))}\n")
    _run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", REQUIREMENTS / f"{name}.txt")
    installed.write_text(wanted)
    return python


def _packages(python):
    return Path(_run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        raise Absent(f"it could not be installed ({last_error(result.stderr)})")
    return result.stdout


def last_error(output):
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    named = [line for line in lines if "Error:" in line or "Exception:" in line or line.startswith("ERROR")]
    return (named or lines or ["no message"])[-1][:200]
