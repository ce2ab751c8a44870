"""Reading the YAML files that say what is allowed. Nothing in them is guessed."""

import contextlib
import json
import re
import unicodedata

import yaml

from rescind_controlplane.cli.options import read_file
from rescind_fence.errors import Invalid

# Comments, and the fields that only people read.
_FREE_TEXT = re.compile(r"(^|\s)#.*|^[\s-]*(name|reason):.*")
# What a web page or a word processor adds. YAML takes it for part of the name, which then matches nothing.
_PASTED = re.compile("[\xa0\u200b\u202f\u2060\ufeff]|^[\u2018\u201c\u201e]")


def read_text(file: str) -> str:
    data = read_file(file)
    try:
        source = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{file}: line {line}: it is not UTF-8; save it as that") from None
    for line, text in enumerate(source.split("\n"), 1):
        if text.startswith("```"):
            raise Invalid(f"{file}: line {line}: this is the fence of a Markdown block; remove it")
        # It looks just like the name that was meant, and would never match it.
        if not unicodedata.is_normalized("NFC", _FREE_TEXT.sub("", text)):
            raise Invalid(
                f"{file}: line {line}: an accent is stored apart from its letter, as macOS does in file "
                'names. Type the word again or, if the name really is so, write it as in "cafe\\u0301"'
            )
    # What is not YAML is for the file's own reader to describe.
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
        _require_typed(file, source)
    return source


def _require_typed(file: str, source: str) -> None:
    key = None
    for event in yaml.parse(source, yaml.SafeLoader):
        if isinstance(event, yaml.ScalarEvent) and event.start_mark and event.end_mark:
            written = source[event.start_mark.index : event.end_mark.index]
            if key not in ("name", "reason") and (found := _PASTED.search(written)):
                raise Invalid(
                    f"{file}: line {event.start_mark.line + 1}: {written[:80]!r} has U+{ord(found[0]):04X}. "
                    "YAML keeps curly quotes, and zero-width and non-breaking spaces, as part of a name; "
                    "type it again"
                )
            key = event.value
