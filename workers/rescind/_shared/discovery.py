"""Where to connect: the arguments, else the environment, else the local stack."""

import os
from pathlib import Path

import msgspec
import platformdirs

from rescind._shared import nats_url
from rescind_fence.errors import Invalid, Unavailable

# Written by `rescind dev` while it runs.
STACK_FILE = "stack.json"
# Set while an isolated task's process loads the script that its worker was started as.
loading_script: str | None = None


class Profile(msgspec.Struct, frozen=True):
    url: str
    token: str


class _Stack(msgspec.Struct):
    profiles: dict[str, Profile]


def local_data() -> Path:
    return Path(os.environ.get("RESCIND_DATA") or platformdirs.user_data_path("rescind") / "dev")


def find(url: str | None, token: str | None) -> Profile:
    if loading_script:
        raise Invalid(
            f"each isolated task loads {loading_script}: start it under `if __name__ == '__main__':`"
        )
    url = (os.environ.get("RESCIND_URL") or None) if url is None else url
    token = os.environ.get("RESCIND_TOKEN") if token is None else token
    # A secret that came out empty must not fall back to the admin's.
    if token == "":
        raise Invalid("the token is empty")
    if url is None:
        local = _local_admin()
        url, token = local.url, token or local.token
    # The local stack's token is never sent to a server that was named some other way.
    if not token:
        raise Invalid("a URL was given without a token; pass one, or set RESCIND_TOKEN")
    if not isinstance(url, str) or not isinstance(token, str):
        raise Invalid("the URL and the token must be text")
    if not (token := token.strip()).isascii() or len(token) > 512:
        raise Invalid("the token must be ASCII, and at most 512 characters long")
    return Profile(nats_url.anchored(url), token)


def _local_admin() -> Profile:
    path = local_data() / STACK_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Stack).profiles["admin"]
    except FileNotFoundError:
        raise Unavailable(
            "no local stack is running; start `rescind dev`, or set RESCIND_URL and RESCIND_TOKEN"
        ) from None
    except (OSError, KeyError, msgspec.DecodeError) as error:
        raise Invalid(f"{path} cannot be read ({error}); start `rescind dev` again to rewrite it") from None
