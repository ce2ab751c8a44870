"""Reading the YAML files that say what is allowed. Nothing in them is guessed."""

import json
import re
import unicodedata

from rescind_controlplane.cli.options import read_file
from rescind_fence.errors import Invalid

# Comments, and the fields that only people read.
_FREE_TEXT = re.compile(r"(^|\s)#.*|^[\s-]*(name|reason):.*")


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
    return source
