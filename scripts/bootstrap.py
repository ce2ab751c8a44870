"""Make a virtual environment and pip-install into it: bootstrap.py FOLDER [PIP_ARGUMENT...]"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from types import ModuleType

OLDEST = (3, 11)


def import_fetch() -> ModuleType:
    """It needs one module of the SDK, whose `__init__` would import dependencies that are not there yet."""
    root = Path(__file__).parents[1]
    sys.path[:0] = [str(root / "controlplane"), str(root / "fence")]
    sdk = sys.modules["rescind"] = ModuleType("rescind")
    sdk.__path__ = [str(root / "workers/rescind")]
    return importlib.import_module("rescind_controlplane.devtools.local.fetch")


def pip_from_debian(work: Path) -> Path:
    """Debian and Ubuntu ship Python without ensurepip. Their pip wheel can be had without root."""
    fetch = import_fetch()
    for source in fetch.sources():
        if source.debian:
            source.fetch(["python3-pip-whl"], work / "pip")
            return next((work / "pip").rglob("pip-*.whl"))
    sys.exit("This Python has no ensurepip. Install your distribution's venv package for it, and try again.")


def create(folder: str, python: str) -> None:
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    venv.create(folder, with_pip=has_ensurepip, symlinks=True)
    if not has_ensurepip:
        with tempfile.TemporaryDirectory() as work:
            wheel = pip_from_debian(Path(work))
            subprocess.run([python, f"{wheel}/pip", "install", "--quiet", "--no-index", wheel], check=True)


def main(folder: str, *arguments: str) -> None:
    if sys.version_info < OLDEST:
        newer = next(filter(None, (shutil.which(f"python3.{minor}") for minor in range(OLDEST[1], 20))), None)
        if newer is None:
            sys.exit("Rescind needs Python 3.11 or later. Name one with: make PYTHON=/path/to/python3")
        os.execv(newer, [newer, *sys.argv])
    python = f"{folder}/bin/python"
    if not Path(folder, "bin/pip").exists():
        create(folder, python)
    if arguments:
        print("Installing dependencies...", flush=True)
        sys.exit(subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments]).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
