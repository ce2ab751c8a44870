"""Keeping what `install` writes out of Git, since a commit of it would lock out whoever lacks Rescind."""

from pathlib import Path

from rescind_fence.errors import Invalid


def ignore(path: Path, *, new: bool) -> None:
    """`new` says that the file is ours, which `is_ours` remembers."""
    file = path.with_name(".gitignore")
    theirs = _theirs(path)
    # Ours come first, so that the user's own lines outrank them, and stay as they are.
    _save(file, _lines(path, new, alone=not theirs) + theirs)


def is_ours(path: Path) -> bool:
    return _lines(path, True, alone=False) in _text(path.with_name(".gitignore"))


def stop_ignoring(path: Path) -> None:
    _save(path.with_name(".gitignore"), _theirs(path))


def _lines(path: Path, new: bool, *, alone: bool) -> bytes:
    verb = "made" if new else "changed"
    return f"# `rescind hooks install` {verb} this file.\n/{path.name}\n".encode() + b"/.gitignore\n" * alone


def _theirs(path: Path) -> bytes:
    text = _text(path.with_name(".gitignore"))
    for alone in (True, False):
        for new in (True, False):
            text = text.replace(_lines(path, new, alone=alone), b"")
    return text


def _text(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise Invalid(f"{file} cannot be read: {error.strerror}") from None


def _save(file: Path, text: bytes) -> None:
    if text == _text(file):
        return
    try:
        if text:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
        else:
            file.unlink()
    except OSError as error:
        raise Invalid(f"{file} cannot be written: {error.strerror}") from None
