"""Keeping the meaning of a settings file when Claude Code is given a copy of it from another folder."""

import re
from pathlib import Path
from typing import Any

_FROM_THE_FILE = re.compile(r"^(\w+\()(?=/[^/])")
_FILE_TOOLS = ("Read(", "Edit(", "Write(")


def anchor(settings: dict[str, Any], file: Path) -> None:
    """Make the paths that start from the file's folder absolute, and guard the file as the host would."""

    def rule(text: str) -> str:
        if not text.startswith(_FILE_TOOLS):
            return text
        return _FROM_THE_FILE.sub(lambda found: found[1] + _pattern(file.parent), text)

    def path(text: str) -> str:
        text = text.strip()
        return text if text == "~" or text.startswith(("/", "~/")) else f"{file.parent}/{text}"

    permissions, sandbox = _part(settings, "permissions", {}), _part(settings, "sandbox", {})
    filesystem = _part(sandbox, "filesystem", {})
    for owner, names, absolute in (
        (permissions, ("allow", "ask", "deny"), rule),
        (filesystem, ("allowRead", "allowWrite", "denyRead", "denyWrite"), path),
    ):
        for name in owner.keys() & names:
            owner[name] = [absolute(it) if isinstance(it, str) else it for it in _part(owner, name, [])]
    if "credentials" in sandbox:
        for entry in _part(_part(sandbox, "credentials", {}), "files", []):
            if isinstance(entry, dict) and isinstance(entry.get("path"), str):
                entry["path"] = path(entry["path"])
    _part(permissions, "ask", []).append(f"Edit({_pattern(file)})")
    _part(filesystem, "denyWrite", []).append(str(file))


def _part(owner: dict[str, Any], name: str, empty: Any) -> Any:
    if owner.get(name) is None:
        owner[name] = empty
    if not isinstance(owner[name], type(empty)):
        raise ValueError(f'"{name}" must be {"an object" if empty == {} else "a list"}')
    return owner[name]


def _pattern(path: Path) -> str:
    """A rule has an absolute path after two slashes. It is a glob, inside the rule's own brackets."""
    glob = re.sub(r"[\\*]", r"\\\g<0>", str(path).rstrip("/")).replace("[", "[[]")
    return "/" + re.sub(r"[\\()]", r"\\\g<0>", glob)
