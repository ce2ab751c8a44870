"""How the first release wrote values. Operations that it keyed are recognised by this."""

from typing import Any

import msgspec


def spelling(value: object) -> Any:
    """None for a value that it refused."""
    try:
        builtins = msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_dump_model)
        return msgspec.json.decode(msgspec.json.encode(builtins))
    except Exception:
        return None


def _dump_model(value: Any) -> Any:
    return value.model_dump(mode="json", warnings=False)
