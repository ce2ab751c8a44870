"""Run Biome and TypeScript's checker, and check that the TypeScript package's types match the HTTP API.

With --fix, write those types again and let Biome correct what it can instead. Node.js comes from PATH or else
from conda-forge, as it does for the tests. The tools come from npm.
"""

import json
import subprocess
import sys

import pytest

from rescind_controlplane.transports.http import openapi
from tests.support import node
from tests.support.paths import ROOT

SCHEMA = node.PACKAGE / "src/schema.ts"
PROJECTS = [".", "examples", "examples/chat", "workers/typescript"]
CHECKS = [["biome", "ci", "--error-on-warnings"], *(["tsc", "--project", it] for it in PROJECTS)]
FIXES = [["biome", "check", "--write"]]


def schema(env: dict[str, str]) -> str:
    document = json.loads(json.dumps(openapi.document()))
    # Every error is a `ProblemDetails`, and saying so for each status would double the file.
    for operation in (it for path in document["paths"].values() for it in path.values()):
        operation["responses"] = {code: it for code, it in operation["responses"].items() if code[0] == "2"}
    generator = node.PACKAGE / "node_modules/.bin/openapi-typescript"
    command = [str(generator), "--default-non-nullable=false", "--empty-objects-unknown"]
    made = subprocess.run(
        command, input=json.dumps(document), stdout=subprocess.PIPE, encoding="utf-8", env=env, check=True
    )
    return made.stdout


def main() -> None:
    try:
        env = node.environment()
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        sys.exit(f"{missing.msg}. Install Node.js, and try again.")
    for folder in (ROOT, node.PACKAGE):
        node.install(folder)

    fix = "--fix" in sys.argv
    if (wanted := schema(env).encode()) != SCHEMA.read_bytes():
        if not fix:
            sys.exit(f"{SCHEMA.relative_to(ROOT)} does not match the OpenAPI document. Run `make format`.")
        SCHEMA.write_bytes(wanted)
    for command in FIXES if fix else CHECKS:
        print(*command, flush=True)
        if status := subprocess.run(command, cwd=ROOT, env=env).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
