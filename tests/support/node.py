"""Node.js, and the packages that the repository's lock files name."""

import fcntl
import json
import os
import subprocess
from pathlib import Path

from tests.support.paths import ROOT
from tests.support.programs import program

PACKAGE = ROOT / "workers/typescript"
VERSIONS = json.loads((PACKAGE / "package.json").read_text())["devDependencies"]
NPM_FLAGS = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]


def environment():
    folders = [ROOT / "node_modules/.bin", Path(program("npm", "nodejs")).parent, os.environ["PATH"]]
    return os.environ | {"PATH": os.pathsep.join(map(str, folders))}


def install(folder):
    """Safe when several processes do so at once."""
    installed, locked = folder / "node_modules/.installed-from", folder / "package-lock.json"
    with locked.open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = lock.read()
        if not installed.exists() or installed.read_bytes() != wanted:
            command = ["npm", "ci", "--include=dev", *NPM_FLAGS]
            subprocess.run(command, cwd=folder, env=environment(), check=True)
            installed.write_bytes(wanted)


def run(*command, cwd, **env):
    ended = subprocess.run(
        command, cwd=cwd, env=environment() | env, capture_output=True, text=True, timeout=170
    )
    assert ended.returncode == 0, ended.stdout[-20_000:] + ended.stderr
    return ended.stdout


def project(shared, ai, sources):
    """An empty project with the packed package installed, and with `sources` checked and compiled there.

    It is made once, for all the processes that have the folder `shared`.
    """
    folder = shared / f"ai-{ai}"
    with (shared / "node.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return folder
        install(ROOT)
        if not any(shared.glob("rescind-*.tgz")):
            install(PACKAGE)
            run("npm", "pack", "--ignore-scripts=false", "--pack-destination", shared, cwd=PACKAGE)
        folder.mkdir(exist_ok=True)
        (folder / "package.json").write_text('{"type": "module"}')
        pinned = [f"{name}@{VERSIONS[name]}" for name in ("zod", "@types/node")]
        run("npm", "install", *NPM_FLAGS, *shared.glob("rescind-*.tgz"), f"ai@{ai}", *pinned, cwd=folder)
        for name, text in sources.items():
            (folder / name).write_text(text)
        options = "--strict --skipLibCheck --module nodenext --target es2023 --types node"
        run("tsc", *options.split(), *sources, cwd=folder)
        (folder / "ready").touch()
    return folder
