"""Rescind's hooks in Claude Code's settings. They name no path, so they work on any machine."""

import codecs
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rescind._hooks import ignoring
from rescind._hooks.claude_code import paths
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


@dataclass(frozen=True)
class _Number:
    """As it was written. A float would round it, or make it infinite."""

    text: str


def install(project: Path) -> Path | None:
    path = project / _FILE
    settings = _read(path)
    if settings.get("disableAllHooks"):
        raise Invalid(f"{path} sets disableAllHooks, so no hook would run. Remove that first")
    if _has_hooks(settings):
        return None
    ignoring.ignore(path, new=not os.path.lexists(path))
    _write(path, _with_ours(settings))
    return path


def uninstall(project: Path) -> Path | None:
    path = project / _FILE
    if (rest := _without_ours(settings := _read(path))) == settings:
        return None
    if path.is_symlink() or not ignoring.is_ours(path):
        _write(path, rest)
        ignoring.stop_ignoring(path)
    elif rest:
        # What has been added since is the user's own, and stays out of Git.
        _write(path, rest)
    else:
        path.unlink()
        ignoring.stop_ignoring(path)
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
    if _switch(settings):
        return True
    return set_up and path.name == _FILE.name and not _has_hooks(settings)


def require_hooks(options: Collection[str], env: Mapping[str, str]) -> None:
    """`env` is what is added to our own environment."""
    for option, variable in _NO_HOOKS.items():
        if option in options or _is_on({**os.environ, **env}.get(variable)):
            raise Invalid(f"with {option} or {variable}, Claude Code runs no hooks, so it cannot be fenced")


def pinned(own: str | None, cwd: Path, folder: Path, *, hooks: bool) -> str:
    """A value for `--settings`: the user's own, with what keeps hooks on. It outranks the user's files."""
    file = None
    if own is None:
        settings: Settings = {}
    elif own.lstrip().startswith("{"):
        settings = _parse(own.encode(errors="surrogatepass"), "the value of --settings")
    elif os.path.isfile(file := (cwd / own).resolve()):
        settings = _read(file)
    else:
        raise Invalid("--settings must be a JSON object, or the path of a file that exists")
    if not isinstance(env := settings.get("env") or {}, dict):
        raise Invalid('"env" in --settings must be an object')
    settings = _with_ours(settings) if hooks else settings
    settings["env"] = env | dict.fromkeys(_NO_HOOKS.values(), "0") | {VARIABLE: str(folder)}
    settings["disableAllHooks"] = False
    if file is None:
        return _json(settings)
    try:
        paths.anchor(settings, file)
    except ValueError as error:
        raise Invalid(f"in {file}, {error}") from None
    # A file may hold secrets, which other users could read in a command line.
    descriptor, copy = tempfile.mkstemp(".json", "settings-", folder)
    with open(descriptor, "w", encoding="utf-8") as opened:
        opened.write(_json(settings))
    return copy


def start(command: Sequence[str], folder: Path) -> Start:
    words, cwd = list(command), Path.cwd()
    names = [word.partition("=")[0] for word in words]
    require_hooks(names[1:], {})
    is_claude = Path(words[0]).name == "claude"
    if not is_claude and ("--setting-sources" in names or not is_installed(cwd)):
        raise Invalid(
            "the hooks can be added only to a command named `claude`. For this one, run "
            "`rescind hooks install claude-code` in this folder first, and do not use --setting-sources"
        )
    # To Claude Code, what follows `--` is the prompt. Of several --settings it reads the last.
    end = words.index("--") if is_claude and "--" in words else len(words)
    if at := max((index for index in range(end) if names[index] == "--settings"), default=0):
        _, joined, own = words[at].partition("=")
        if not joined and at + 1 == len(words):
            raise Invalid("--settings needs a value")
        ours = pinned(own if joined else words[at + 1], cwd, folder, hooks=True)
        words[at : at + (1 if joined else 2)] = "--settings", ours
    elif is_claude:
        words[1:1] = "--settings", pinned(None, cwd, folder, hooks=True)
    else:
        _require_no_switch(cwd)
    return Start(words)


def _require_no_switch(project: Path) -> None:
    """For a command that may not pass an option on, so that nothing outranks these files."""
    moved = os.environ.get("CLAUDE_CONFIG_DIR")
    user = Path(moved or Path.home() / ".claude") / "settings.json"
    state = Path(moved or Path.home()) / ".claude.json"
    for path in (user, state, project / ".claude/settings.json", project / _FILE):
        if switch := _switch(_read(path)):
            raise Invalid(
                f"{path} sets {switch}, which would switch the hooks off. Remove that, "
                "or give Claude Code --settings '{}', to which Rescind adds what overrides it"
            )


def _switch(settings: Settings) -> str | None:
    """The name of a setting that keeps the hooks from running, or from reaching the session."""
    if settings.get("disableAllHooks"):
        return "disableAllHooks"
    if not isinstance(env := settings.get("env"), dict):
        return None
    if VARIABLE in env:
        return VARIABLE
    return next((name for name in _NO_HOOKS.values() if _is_on(env.get(name))), None)


def _is_on(value: object) -> bool:
    return str(value or "").lower() not in ("", "0", "false")


def _hooks() -> dict[str, list[Settings]]:
    guard = {"type": "command", "command": _GUARD, "timeout": HOST_SECONDS, "onFailure": "block"}
    report = {"type": "command", "command": _REPORT, "timeout": HOST_SECONDS}
    return {event: [{"hooks": [guard if event in GUARDS else report]}] for event in (*GUARDS, *REPORTS)}


def _has_hooks(settings: Settings) -> bool:
    found = settings.get("hooks") or {}
    return all(group in found.get(event, []) for event, [group] in _hooks().items())


def _with_ours(settings: Settings) -> Settings:
    hooks = _without_ours(settings).get("hooks") or {}
    ours = {event: [*hooks.get(event, []), group] for event, [group] in _hooks().items()}
    return settings | {"hooks": hooks | ours}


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
        return _parse(path.read_bytes(), str(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}") from None


def _parse(data: bytes, source: str) -> Settings:
    try:
        settings = json.loads(data if data.strip() else b"{}", object_pairs_hook=_object, parse_float=_Number)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{source} cannot be read as JSON, and was left as it is: {error}") from None
    if not isinstance(settings, dict):
        raise Invalid(f"{source} must hold a JSON object")
    hooks = settings.get("hooks") or {}
    if not isinstance(hooks, dict) or not all(
        _is_objects(groups) and all(_is_objects(group.get("hooks", [])) for group in groups)
        for groups in hooks.values()
    ):
        raise Invalid(
            f'"hooks" in {source} must give each event a list of objects, each with a list of hooks'
        )
    return settings


def _object(pairs: list[tuple[str, Any]]) -> Settings:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    return found


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _json(settings: Settings, indent: str | None = None) -> str:
    mark = os.urandom(16).hex()
    text = json.dumps(settings, indent=indent, ensure_ascii=False, default=lambda number: mark + number.text)
    return re.sub(f'"{mark}([^"]+)"', r"\1", text).encode(errors="backslashreplace").decode()


def _write(path: Path, settings: Settings) -> None:
    """Through any link, with the file's own indentation and mode, and never seen half written."""
    path = path.resolve()
    try:
        path.parent.mkdir(exist_ok=True)
        old = path.read_bytes() if path.exists() else b""
        indent = found[1].decode() if (found := re.search(rb'\n([ \t]+)"', old)) else "  "
        text = _json(settings, indent) + "\n"
        encoding = "utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8"
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fresh = Path(folder, path.name)
            fresh.write_text(text, encoding, newline="\r\n" if b"\r\n" in old else "\n")
            if path.exists():
                shutil.copymode(path, fresh)
            fresh.replace(path)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}") from None
