"""Having opencode load Rescind's plugin. None of the user's settings files is read or changed."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rescind._hooks import ignoring
from rescind._hooks.host import Start
from rescind._hooks.server import CLIENT_SECONDS
from rescind_fence.errors import Invalid

_PLUGIN = Path(__file__).with_name("plugin.mjs")
# opencode goes on without a plugin that fails to load. So it starts with a rule that denies every tool, which
# the plugin removes. The pattern means the same as "*", and leaves the user's own rule for that in place.
_LOCK = "***"

_FILE = Path(".opencode/plugins/rescind.js")
_MARK = "// Written by `rescind hooks install opencode`."
_GUARD = f"""{_MARK} To remove it, run `rescind hooks uninstall opencode`.
export const RequireRescind = async () => ({{
  "tool.execute.before": async () => {{
    if (!globalThis[Symbol.for("rescind.fenced")]) {{
      throw new Error(
        "This project needs Rescind, so this call was not run. " +
          "Tell the user to start the agent with: rescind hooks exec --intent ID -- opencode",
      );
    }}
  }},
}});
"""


def install(project: Path) -> Path | None:
    path = project / _FILE
    if (found := _read(path)) == _GUARD:
        return None
    if found is not None and not found.startswith(_MARK):
        raise Invalid(f"{path} is not Rescind's, and was left as it is. Give it another name first")
    ignoring.ignore(path, new=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # opencode would pass over a plugin that was half written.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (fresh := Path(folder, path.name)).write_text(_GUARD)
            fresh.replace(path)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}") from None
    return path


def uninstall(project: Path) -> Path | None:
    path = project / _FILE
    if not (_read(path) or "").startswith(_MARK):
        return None
    try:
        path.unlink()
    except OSError as error:
        raise Invalid(f"{path} cannot be removed: {error.strerror}") from None
    ignoring.stop_ignoring(path)
    with contextlib.suppress(OSError):
        path.parent.rmdir()
        path.parent.parent.rmdir()
    return path


def start(command: Sequence[str], folder: Path) -> Start:
    options = {word.partition("=")[0] for word in command[1:]}
    if "--pure" in options or os.environ.get("OPENCODE_PURE", "").lower() not in ("", "0", "false"):
        raise Invalid("with --pure or OPENCODE_PURE, opencode loads no plugins, so it cannot be fenced")
    if "--attach" in options or "attach" in command[1:2]:
        raise Invalid("an attached opencode has its server run the tools. Fence `opencode serve` instead")
    config, permission = _variable("OPENCODE_CONFIG_CONTENT"), _variable("OPENCODE_PERMISSION")
    if not isinstance(others := config.get("plugin", []), list):
        raise Invalid('"plugin" in OPENCODE_CONFIG_CONTENT must be a list')
    plugin = Path(shutil.copy(_PLUGIN, folder)).as_uri()
    settings = {"socket": str(folder / "socket"), "seconds": CLIENT_SECONDS, "lock": _LOCK}
    # Last, so that it sees a call's arguments as other plugins have left them.
    config["plugin"] = [*others, [plugin, settings]]
    variables = {"OPENCODE_CONFIG_CONTENT": config, "OPENCODE_PERMISSION": permission | {_LOCK: "deny"}}
    return Start(command, {name: json.dumps(value) for name, value in variables.items()})


def _variable(name: str) -> dict[str, Any]:
    problem = f"Rescind adds to {name}, so it must be a JSON object, without comments"
    try:
        value = json.loads(os.environ.get(name) or "{}")
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{problem}: {error}") from None
    if not isinstance(value, dict):
        raise Invalid(problem)
    return value


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}") from None
