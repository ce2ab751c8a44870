"""Users' values, to the ledger and back. Each comes back equal, or is refused with the name of its field.

A value is stored as a JSON view, which policy and people see, and a shape, which says what JSON cannot.
"""

from rescind._values.annotations import annotations_of, return_type
from rescind._values.arguments import Arguments, identities
from rescind._values.copying import snapshot, without_streams
from rescind._values.hooks import ByName, Hook, for_a_hook
from rescind._values.options import choice, sequence
from rescind._values.parameters import Parameters, written_out
from rescind._values.results import encode_result, for_the_ledger, restored
from rescind._values.secrets import redact, shown_in
from rescind._values.shapes import Unfit
from rescind._values.stored import Encoded, digest_of, dump, load, plain, restore, secrets_in
from rescind._values.validated import Validated

__all__ = [
    "Arguments",
    "ByName",
    "Encoded",
    "Hook",
    "Parameters",
    "Unfit",
    "Validated",
    "annotations_of",
    "choice",
    "digest_of",
    "dump",
    "encode_result",
    "for_a_hook",
    "for_the_ledger",
    "identities",
    "load",
    "plain",
    "redact",
    "restore",
    "restored",
    "return_type",
    "secrets_in",
    "sequence",
    "shown_in",
    "snapshot",
    "without_streams",
    "written_out",
]
