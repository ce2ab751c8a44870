"""Rescind's hooks in Claude Code's settings. They name no path, so they work on any machine."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rescind._hooks.host import Start
from rescind._hooks.server import HOST_SECONDS, VARIABLE
from rescind_fence.errors import Invalid

# If one of these hooks fails, what it guards must not happen.
GUARDS = ("PreToolUse", "PreSkillShellCommand", "UserPromptSubmit", "ConfigChange")
REPORTS = (
    *("PostToolUse", "PostToolUseFailure", "PostToolBatch", "PermissionRequest", "PermissionDenied"),
    *("Stop", "StopFailure", "SubagentStop", "Interrupt"),
)
# The user's own file, which is not committed, so that the rest of a team is not locked out.
_FILE = Path(".claude/settings.local.json")
_CLIENT = f'(. "${VARIABLE}/hook")'
# Status 2 blocks, and any other failure would not. Older versions of the host do not know `onFailure`.
_GUARD = (
    f'[ -n "${VARIABLE}" ] && {_CLIENT} || {{ echo "Rescind did not answer, so this was not run. '
    'Tell the user to start the agent with: rescind hooks exec --intent ID -- claude" >&2; exit 2; }'
)
# Here status 2 would be taken for an instruction. A call that is not reported is unknown.
_REPORT = f'[ -n "${VARIABLE}" ] && {_CLIENT} || exit 0'
_NO_HOOKS = {"--bare": "CLAUDE_CODE_SIMPLE", "--safe-mode": "CLAUDE_CODE_SAFE_MODE"}

Settings = dict[str, Any]


def install(project: Path) -> Path | None:
    path = project / _FILE
    settings = _read(path)
    if settings.get("disableAllHooks"):
        raise Invalid(f"{path} sets disableAllHooks, so no hook would run. Remove that first")
    if _has_hooks(settings):
        return None
    hooks = _without_ours(settings).get("hooks") or {}
    ours = {event: [*hooks.get(event, []), group] for event, [group] in _hooks().items()}
    _write(path, settings | {"hooks": hooks | ours})
    return path


def uninstall(project: Path) -> Path | None:
    path = project / _FILE
    if (rest := _without_ours(settings := _read(path))) == settings:
        return None
    if rest or path.is_symlink():
        _write(path, rest)
    else:
        path.unlink()
        with contextlib.suppress(OSError):
            path.parent.rmdir()
    return path


def is_installed(project: Path) -> bool:
    with contextlib.suppress(Invalid):
        settings = _read(project / _FILE)
        return _has_hooks(settings) and not settings.get("disableAllHooks")
    return False


def would_unhook(path: Path, *, set_up: bool) -> bool:
    """Whether the host should ignore this file, as it now stands, for the rest of the session."""
    if path.suffix != ".json":
        return False
    try:
        settings = _read(path)
    except Invalid:
        return True
    if settings.get("disableAllHooks") or VARIABLE in str(settings.get("env")):
        return True
    return set_up and path.name == _FILE.name and not _has_hooks(settings)


def require_hooks(options: Collection[str], env: Mapping[str, str]) -> None:
    """`env` is what is added to our own environment."""
    for option, variable in _NO_HOOKS.items():
        if option in options or {**os.environ, **env}.get(variable, "").lower() not in ("", "0", "false"):
            raise Invalid(f"with {option} or {variable}, Claude Code runs no hooks, so it cannot be fenced")


def start(command: Sequence[str], folder: Path) -> Start:
    options = {word.partition("=")[0] for word in command[1:]}
    require_hooks(options, {})
    if Path(command[0]).name == "claude" and "--settings" not in options:
        # These outrank the project's files, and the agent cannot edit them.
        settings = {"hooks": _hooks(), "disableAllHooks": False, "env": {VARIABLE: str(folder)}}
        return Start([command[0], "--settings", json.dumps(settings), *command[1:]])
    if "--setting-sources" in options or not is_installed(Path.cwd()):
        raise Invalid(
            "the hooks can be added only to a command named `claude` that has no --settings. For this one, "
            "run `rescind hooks install claude-code` in this folder first, and do not use --setting-sources"
        )
    return Start(command)


def _hooks() -> dict[str, list[Settings]]:
    guard = {"type": "command", "command": _GUARD, "timeout": HOST_SECONDS, "onFailure": "block"}
    report = {"type": "command", "command": _REPORT, "timeout": HOST_SECONDS}
    return {event: [{"hooks": [guard if event in GUARDS else report]}] for event in (*GUARDS, *REPORTS)}


def _has_hooks(settings: Settings) -> bool:
    found = settings.get("hooks") or {}
    return all(group in found.get(event, []) for event, [group] in _hooks().items())


def _without_ours(settings: Settings) -> Settings:
    """A list or an object goes too, if it had nothing but ours."""
    hooks = {}
    for event, groups in (before := settings.get("hooks") or {}).items():
        kept = []
        for group in groups:
            others = [hook for hook in group.get("hooks", []) if _CLIENT not in str(hook.get("command"))]
            if others == group.get("hooks", []):
                kept.append(group)
            elif others:
                kept.append(group | {"hooks": others})
        if kept or not groups:
            hooks[event] = kept
    if hooks == before:
        return settings
    return settings | {"hooks": hooks} if hooks else {k: v for k, v in settings.items() if k != "hooks"}


def _read(path: Path) -> Settings:
    try:
        data = path.read_bytes()
        settings = json.loads(data, object_pairs_hook=_object) if data.strip() else {}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise Invalid(f"{path} cannot be read as JSON, and was left as it is: {error}") from None
    if not isinstance(settings, dict):
        raise Invalid(f"{path} must hold a JSON object")
    hooks = settings.get("hooks") or {}
    if not isinstance(hooks, dict) or not all(
        _is_objects(groups) and all(_is_objects(group.get("hooks", [])) for group in groups)
        for groups in hooks.values()
    ):
        raise Invalid(f'"hooks" in {path} must give each event a list of objects, each with a list of hooks')
    return settings


def _object(pairs: list[tuple[str, Any]]) -> Settings:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    return found


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _write(path: Path, settings: Settings) -> None:
    """Through any link, with the file's own indentation and mode, and never seen half written."""
    path = path.resolve()
    try:
        path.parent.mkdir(exist_ok=True)
        old = path.read_bytes() if path.exists() else b""
        indent = found[1].decode() if (found := re.search(rb'\n([ \t]+)"', old)) else "  "
        text = json.dumps(settings, indent=indent, ensure_ascii=False) + "\n"
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fresh = Path(folder, path.name)
            fresh.write_text(text, "utf-8", "backslashreplace", newline="\r\n" if b"\r\n" in old else "\n")
            if old:
                shutil.copymode(path, fresh)
            fresh.replace(path)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}") from None
