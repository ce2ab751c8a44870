"""A tool's arguments and results may be whole files. Of a large part, a digest and a preview are kept."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from rescind._values import equality
from rescind._values.shapes import JSON, Shape, column
from rescind._values.stored import Encoded
from rescind_fence import limits
from rescind_fence.encoding import OMITTED

_PREVIEW = 200
# Parts over the first size are left out, and if that is not enough, those over the second.
_SIZES = 8 * limits.KIB, limits.KIB
# Objects are kept around their large parts, so that a policy can still read `args.file.path`.
_LEVELS = 4
_FIELDS = 256
_LARGE = Shape("large")
_whole_numbers = msgspec.json.Decoder(float_hook=equality.number)


def fitted(encoded: Encoded, most: int, *, preview: bool = True, by_name: bool = False) -> Encoded:
    """With as much left out as it takes to store it in `most` bytes. `by_name` is for arguments."""
    if _size(encoded.stored) <= most:
        return encoded
    if by_name and encoded.shape is JSON:
        encoded = Encoded(encoded.view, Shape("object"))
    for size in _SIZES:
        if _size((smaller := _without_large(encoded, size, _LEVELS, preview)).stored) <= most:
            return smaller
    return _left_out(encoded, preview)


def _without_large(encoded: Encoded, size: int, levels: int, preview: bool) -> Encoded:
    view, shape = encoded.view, encoded.shape
    if _size(view) <= size:
        return encoded
    if not (levels and shape.kind in ("json", "dict", "object") and isinstance(view, dict)):
        return _left_out(encoded, preview)
    if len(view) > _FIELDS:
        return _left_out(encoded, preview)
    parts = {
        key: _without_large(Encoded(view[key], part), size, levels - 1, preview)
        for key, part in equality.parts_of(view, shape)
    }
    kind, fields = ("object", tuple(view)) if shape.kind == "object" else ("dict", ())
    shape = replace(shape, kind=kind, fields=fields, parts=column([part.shape for part in parts.values()]))
    return Encoded({key: part.view for key, part in parts.items()}, shape)


def _left_out(encoded: Encoded, preview: bool) -> Encoded:
    """The digest is of its identity, so that the same call has the same one."""
    view: Any = encoded.view
    if not isinstance(view, str):
        plain = encoded.shape is JSON
        view = limits.canonical(
            _whole_numbers.decode(msgspec.json.encode(view))
            if plain
            else equality.identity(view, encoded.shape)
        )
    content = view.encode()
    marker = {OMITTED: "too large", "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    return Encoded(marker | {"preview": view[:_PREVIEW] if preview else ""}, _LARGE)


def _size(view: Any) -> int:
    return len(msgspec.json.encode(view))
