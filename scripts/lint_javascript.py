"""Run Biome and TypeScript's checker on the JavaScript. With --fix, let Biome correct what it can instead.

Node.js comes from PATH or else from conda-forge, as it does for the tests. The tools come from npm.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.programs import program

PROJECTS = [".", "examples", "examples/chat"]
CHECKS = [["biome", "ci", "--error-on-warnings"], *(["tsc", "--project", it] for it in PROJECTS)]
FIXES = [["biome", "check", "--write"]]


def main() -> None:
    try:
        npm = Path(program("npm", "nodejs"))
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        sys.exit(f"{missing.msg}. Install Node.js, and try again.")
    folders = [str(ROOT / "node_modules/.bin"), str(npm.parent), os.environ["PATH"]]
    env = os.environ | {"PATH": os.pathsep.join(folders)}

    commands = FIXES if "--fix" in sys.argv else CHECKS
    # npm writes this file last.
    installed = ROOT / "node_modules/.package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < (ROOT / "package-lock.json").stat().st_mtime:
        commands = [["npm", "ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"], *commands]
    for command in commands:
        print(*command, flush=True)
        if status := subprocess.run(command, cwd=ROOT, env=env).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
