"""What a NATS URL says: the servers, and the user to be there."""

import base64
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

import msgspec

from rescind_fence.errors import Invalid

_OPTION = "creds"
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.([\w-]+)\.[\w-]+)\s*$", re.MULTILINE)
_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_FILE_BYTES = 2**20


class _Claims(msgspec.Struct):
    sub: str
    name: str = ""
    exp: int = 0


class Keys:
    """A user's JWT, its NKey seed, or both, from files in the forms that `nsc` and `nk` write."""

    def __init__(self, files: Sequence[str]) -> None:
        self._files = files
        self._load()
        self.name = self._claims.name or self._claims.sub

    def proof(self, nonce: str) -> dict[str, str]:
        """For the protocol's CONNECT. The files are read each time, since a JWT is renewed in place."""
        # One that is half written now will be whole at the next attempt.
        with suppress(Invalid):
            self._load()
        fields = {"jwt": self._jwt} if self._jwt else {"nkey": self._claims.sub}
        if self._pair:
            fields["sig"] = base64.urlsafe_b64encode(self._pair.sign(nonce.encode())).decode().rstrip("=")
        return fields

    def describe(self) -> str:
        expired = ", whose JWT has expired" if 0 < self._claims.exp <= time.time() else ""
        return f"the credentials in {' and '.join(self._files)}{expired}"

    def _load(self) -> None:
        # Most processes never need it, and it loads a cryptographic library.
        import nkeys

        text, where = "\n".join(map(_read, self._files)), " and ".join(self._files)
        jwt, seed = _JWT.search(text), _SEED.search(text)
        pair = nkeys.from_seed(seed[1].encode()) if seed else None
        if jwt:
            try:
                claims = msgspec.json.decode(base64.urlsafe_b64decode(f"{jwt[2]}=="), type=_Claims)
            except (ValueError, msgspec.DecodeError):
                raise Invalid(f"the JWT in {where} is damaged") from None
            if pair and pair.public_key.decode() != claims.sub:
                raise Invalid(f"the seed in {where} is not that of the JWT's user")
        elif pair:
            claims = _Claims(pair.public_key.decode())
        else:
            raise Invalid(f"there is no JWT in {where}, nor a user's NKey seed, which begins with SU")
        self._jwt, self._pair, self._claims = jwt[1] if jwt else "", pair, claims


class Destination(NamedTuple):
    # As nats-py takes them.
    servers: list[str]
    tls: bool
    # Its inboxes go by this.
    user: str
    keys: Keys | None
    # Safe to show: it leaves out the password.
    address: str

    def describe_credentials(self) -> str:
        if self.keys:
            return self.keys.describe()
        if not self.user:
            return f"a URL with no user and password, and no ?{_OPTION}=FILE"
        is_token = urlsplit(self.servers[0]).password is None
        return "the token in the URL" if is_token else "the user and password in the URL"


def parse(url: str) -> Destination:
    parts = _split(url)
    if len({part.scheme for part in parts}) > 1:
        raise Invalid("the NATS URL mixes tls:// and nats://; use one of them for every server")
    first, files = parts[0], list(dict.fromkeys(file for part in parts for file in _files(part)))
    if files and any(part.password for part in parts):
        raise Invalid(f"the NATS URL has both a password and ?{_OPTION}=; give one of them")
    keys = Keys(files) if files else None
    named = next((part for part in parts if part.username), first)
    user = unquote(named.username or "") or (keys.name if keys else "")
    # With keys, nats-py would send the user's name as a token.
    logins = ["" if keys else _login(part) or _login(named) for part in parts]
    servers = [f"{part.scheme}://{login}{_address(part)}" for part, login in zip(parts, logins, strict=True)]
    return Destination(servers, first.scheme == "tls", user, keys, _address(first))


def anchored(url: str) -> str:
    """With its files named in full, for the connections that are made after a change of folder."""
    if "?" not in url:
        return url
    return ",".join(
        part._replace(query="&".join(f"{_OPTION}={quote(file)}" for file in _files(part))).geturl()
        for part in _split(url)
    )


def _split(url: str) -> list[SplitResult]:
    with suppress(ValueError):
        parts = [urlsplit(server.strip()) for server in url.split(",")]
        if all(part.scheme in ("nats", "tls") and part.hostname and part.port != 0 for part in parts):
            return parts
    raise Invalid(
        "the NATS URL must look like nats://user:password@host:4222, with commas between several; "
        "percent-encode any of , / ? # % [ ] in a password"
    )


def _login(part: SplitResult) -> str:
    return part.netloc.removesuffix(_address(part))


def _address(part: SplitResult) -> str:
    return part.netloc.rpartition("@")[2]


def _files(part: SplitResult) -> list[str]:
    files = []
    for option in filter(None, part.query.split("&")):
        name, _, file = map(unquote, option.partition("="))
        # Neither is repeated in the error, since it may be a secret.
        if name != _OPTION or not file:
            raise Invalid(f"the only option of a NATS URL is ?{_OPTION}=FILE")
        if _JWT.search(file) or _SEED.search(file):
            raise Invalid(f"?{_OPTION}= takes the name of a file, and not what is in it")
        files.append(os.path.abspath(os.path.expanduser(file)))
    return files


def _read(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            return opened.read(_FILE_BYTES)
    except (OSError, ValueError) as error:
        raise Invalid(f"the NATS credentials cannot be read: {error}") from None
