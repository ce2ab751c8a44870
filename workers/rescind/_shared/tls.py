"""TLS contexts from files that an operator names, with errors that say which file is at fault."""

import os
import ssl

from rescind_fence.errors import Invalid


def for_nats() -> ssl.SSLContext:
    """It verifies the server's certificate and host name, and nothing turns that off."""
    ca, cert, key = (os.environ.get(f"RESCIND_NATS_{name}") or None for name in ("CA", "CERT", "KEY"))
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise Invalid(f"RESCIND_NATS_CA names {ca}, which gives no PEM certificate: {error}") from None
    if cert:
        identify(context, cert, key)
    elif key:
        raise Invalid("RESCIND_NATS_KEY is set without RESCIND_NATS_CERT")
    return context


def identify(context: ssl.SSLContext, cert: str, key: str | None) -> None:
    """With no `key`, it is in the certificate's file."""

    def no_passphrase() -> str:
        # OpenSSL would otherwise wait for one on the terminal.
        raise Invalid(f"the key in {key or cert} is encrypted; give one that has no passphrase")

    try:
        context.load_cert_chain(cert, key, no_passphrase)
    except OSError as error:
        files = f"{cert} and {key}" if key else cert
        raise Invalid(f"a PEM certificate and its key cannot be read from {files}: {error}") from None
