"""MCP's conformance suite, fetched from npm into the cache and run with nothing of this machine's."""

import fcntl
import json
import os
import re
import subprocess
from pathlib import Path

import platformdirs
import pytest

from tests.support.programs import program

VERSION = "0.1.16"
_PACKAGES = [f"@modelcontextprotocol/conformance@{VERSION}", "@modelcontextprotocol/sdk@1.32.3"]
# The suite imports `globSync` for a command that is not used here, and Node.js 20 has none.
_HOOKS = """
const fs = "export * from 'node:fs'; export {default} from 'node:fs'; export const globSync = null";
export const resolve = (name, context, next) =>
  name === "fs" ? { url: `data:text/javascript,${fs}`, shortCircuit: true } : next(name, context);
"""
_REGISTER = 'import { register } from "node:module"; register("./hooks.mjs", import.meta.url);'


def installed():
    npm = Path(program("npm", "nodejs"))
    cache = Path(os.environ.get("RESCIND_CACHE") or platformdirs.user_cache_path("rescind")).absolute()
    root = cache / f"mcp-conformance-{VERSION}"
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "fetched").exists():
            (root / "package.json").write_text("{}")
            command = [npm, "install", "--ignore-scripts", "--no-audit", "--no-fund", *_PACKAGES]
            env = os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"}
            done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
            if done.returncode:
                (pytest.fail if "CI" in os.environ else pytest.skip)(f"npm failed: {done.stderr}")
            (root / "fetched").touch()
    return root / "node_modules/@modelcontextprotocol/conformance/dist/index.js"


def run(url, home):
    """For each of the suite's scenarios for a server, its checks."""
    home.mkdir()
    (home / "hooks.mjs").write_text(_HOOKS)
    (home / "register.mjs").write_text(_REGISTER)
    node = [program("node", "nodejs"), "--import", "./register.mjs", installed()]
    command = [*node, "server", "--url", url, "--suite", "all", "--output-dir", "results"]
    done = subprocess.run(command, cwd=home, env={"HOME": str(home)}, capture_output=True, timeout=240)
    results = list(home.glob("results/*/checks.json"))
    assert results, done.stderr[-2000:]
    return {
        re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", it.parent.name): json.loads(it.read_text())
        for it in results
    }
