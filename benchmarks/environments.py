"""The peers' Python environments: one for each file in `peers/`, and one for the release."""

import subprocess
import sys
import tempfile
from pathlib import Path

REQUIREMENTS = Path(__file__).parent / "peers"
# FFCV needs torch, which is gigabytes, so it sees that environment's packages behind its own.
BUILT_ON = {"ffcv": "torch"}
RELEASE = "e11c1f89f00a34f60d5af106f1e9110ebaf8fd5f"  # 0.2


class Absent(Exception):
    """A peer cannot run here. The message says why."""


def python_of(name, root):
    """The interpreter of the environment `name` under `root`, installed first if its requirements are new."""
    folder = Path(root).absolute() / name
    python, installed = folder / "bin/python", folder / "installed.txt"
    wanted = f"{RELEASE} on {sys.prefix}\n" if name == "release" else (REQUIREMENTS / f"{name}.txt").read_text()
    if installed.exists() and installed.read_text() == wanted:
        return python
    print(f"Installing {name} in {folder}", file=sys.stderr)
    if name == "release":
        _install_release(folder, python)
    else:
        _run(sys.executable, "-m", "venv", folder.resolve())
        if name in BUILT_ON:
            _put_behind(python, python_of(BUILT_ON[name], root))
        _install(python, "-r", REQUIREMENTS / f"{name}.txt")
    installed.write_text(wanted)
    return python


def _install_release(folder, python):
    """It sees this environment's packages behind its own, so it is quick to install and differs only in viewgrain."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "release.tar.gz")
        command = "git", "-C", REQUIREMENTS.parents[1], "archive", "--prefix=viewgrain/", "-o", archive, RELEASE
        _run(*command, failure=f"commit {RELEASE[:7]} could not be read from the git history")
        _run(sys.executable, "-m", "venv", "--clear", "--without-pip", folder.resolve())
        _put_behind(python, sys.executable)
        _install(python, "--no-deps", "--no-build-isolation", "--ignore-installed", archive)


def _put_behind(python, other):
    (_packages(python) / "base.pth").write_text(f"{_packages(other)}\n")


def _install(python, *arguments):
    _run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments)


def _packages(python):
    return Path(_run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())


def _run(*command, failure="it could not be installed"):
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise Absent(f"{failure} (there is no {command[0]})") from None
    if result.returncode:
        print(result.stderr, file=sys.stderr)
        raise Absent(f"{failure} ({last_error(result.stderr)})")
    return result.stdout


def last_error(output):
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    named = [line for line in lines if "Error:" in line or "Exception:" in line or line.startswith("ERROR")]
    return (named or lines or ["no message"])[-1][:200]
