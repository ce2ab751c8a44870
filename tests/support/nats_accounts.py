"""NKeys and JWTs for a NATS server, as an operator would issue them with `nsc`."""

import base64
import json
import os
import time

import nkeys

from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST, Nats
from rescind_controlplane.transports.nats import permissions

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


class Key:
    def __init__(self, prefix=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.public = self._pair.public_key.decode()

    def issue(self, subject, name, kind, claims, **outer):
        def encoded(data):
            return base64.urlsafe_b64encode(data).decode().rstrip("=")

        body = {"iat": int(time.time()) - 60, "iss": self.public, "sub": subject.public, "name": name}
        body |= {"jti": os.urandom(8).hex(), "nats": claims | {"type": kind, "version": 2}} | outer
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body
        signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{encoded(self._pair.sign(signed.encode()))}"


def allowed(user):
    return permissions.CONTROL_PLANE if user == CONTROL_PLANE_USER else permissions.of_client(user, None)


class NkeyNats(Nats):
    """Its users are public keys, and their inboxes go by those."""

    def __init__(self, folder, users):
        super().__init__(folder, {})
        folder.mkdir(parents=True)
        listed = []
        for user in users:
            (folder / f"{user}.creds").write_text(f"{(key := Key()).seed}\n")
            name = user if user == CONTROL_PLANE_USER else key.public
            listed.append({"nkey": key.public, "permissions": allowed(name)})
        self.settings["authorization"] = {"users": listed}

    def url(self, user, port=None):
        return f"nats://{HOST}:{port or self.port}?creds={self.folder / user}.creds"


class JwtNats(Nats):
    """In operator mode, with one account. `limits` are the account's."""

    url = NkeyNats.url

    def __init__(self, folder, users, **limits):
        super().__init__(folder, {})
        folder.mkdir(parents=True)
        operator, system = Key(nkeys.PREFIX_BYTE_OPERATOR), Key(nkeys.PREFIX_BYTE_ACCOUNT)
        self._account = account = Key(nkeys.PREFIX_BYTE_ACCOUNT)
        limits = UNLIMITED | {"conn": -1, "disk_storage": -1, "streams": -1} | limits
        self.settings = {
            "authorization": {},
            "operator": operator.issue(operator, "operator", "operator", {}),
            "system_account": system.public,
            "resolver": "MEMORY",
            "resolver_preload": {
                system.public: operator.issue(system, "system", "account", {}),
                account.public: operator.issue(account, "rescind", "account", {"limits": limits}),
            },
        }
        for user in users:
            self.write_creds(user)

    def jwt(self, user, key, *, bearer=False, **outer):
        may = allowed(user)
        claims = {
            "pub": {"allow": may["publish"]},
            "sub": {"allow": may["subscribe"]},
            "bearer_token": bearer,
        }
        return self._account.issue(key, user, "user", UNLIMITED | claims, **outer)

    def write_creds(self, user, **outer):
        jwt = self.jwt(user, key := Key(), **outer)
        (self.folder / f"{user}.creds").write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{key.seed}\n------END USER NKEY SEED------\n"
        )
