"""One signed POST, to an address that the guard has passed."""

import asyncio
import base64
import contextlib
import email.utils
import functools
import hmac
import socket
import ssl
import time
from collections.abc import Sequence
from typing import NamedTuple

import httpx

from rescind_controlplane.webhooks import guard
from rescind_fence.errors import Invalid

# For the whole attempt, from the look-up to the last header of the answer.
ATTEMPT_SECONDS = 15
_CONNECT_SECONDS = 4
_LONGEST_RETRY_AFTER = 3600


class Result(NamedTuple):
    status: int | None
    # Empty if it was delivered. It has nothing of the URL or of the answer's text.
    error: str
    retry_after: float = 0


def signed_headers(id: str, body: bytes, secrets: Sequence[str], seconds: int) -> dict[str, str]:
    """As Standard Webhooks specifies, with a signature for each secret."""
    content = f"{id}.{seconds}.".encode() + body
    keys = (base64.b64decode(secret.removeprefix("whsec_")) for secret in secrets)
    signatures = (base64.b64encode(hmac.digest(key, content, "sha256")).decode() for key in keys)
    return {
        "webhook-id": id,
        "webhook-timestamp": str(seconds),
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


async def post(url: str, headers: dict[str, str], body: bytes, allowed: Sequence[guard.Network]) -> Result:
    try:
        async with asyncio.timeout(ATTEMPT_SECONDS):
            *earlier, last = await guard.permitted(url, allowed)
            for address in earlier:
                with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await _post_to(address, url, headers, body)
            return await _post_to(last, url, headers, body)
    except Invalid as refusal:
        return Result(None, str(refusal))
    except TimeoutError:
        return Result(None, f"no answer within {ATTEMPT_SECONDS} s")
    except socket.gaierror:
        return Result(None, "the host's name could not be resolved")
    except (httpx.InvalidURL, UnicodeError):
        return Result(None, "the URL's host is malformed")
    except (httpx.HTTPError, OSError) as error:
        return Result(None, _cause(error))


async def _post_to(address: guard.Address, url: str, headers: dict[str, str], body: bytes) -> Result:
    """The URL is given the address, so nothing looks the name up again. TLS still checks the name."""
    target = httpx.URL(url)
    fixed = {"host": target.netloc.decode(), "content-type": "application/json", "user-agent": "Rescind"}
    request = httpx.Request(
        "POST",
        target.copy_with(host=str(address)),
        headers=headers | fixed,
        content=body,
        extensions={"sni_hostname": target.raw_host.decode(), "timeout": {"connect": _CONNECT_SECONDS}},
    )
    # A bare transport follows no redirect, takes no proxy or netrc from the environment, and logs no URL.
    async with httpx.AsyncHTTPTransport(verify=_tls()) as transport:
        response = await transport.handle_async_request(request)
        # The body is never read, so it can be neither large nor slow.
        await response.aclose()
    status = response.status_code
    if response.is_success:
        return Result(status, "")
    redirect = ", and redirects are not followed" if 300 <= status < 400 else ""
    wait = retry_after(response.headers.get("retry-after", ""), time.time())
    return Result(status, f"it answered {status}{redirect}", wait)


def retry_after(header: str, now: float) -> float:
    """In seconds, from either of the header's forms."""
    try:
        wait = (
            int(header) if header.isdigit() else email.utils.parsedate_to_datetime(header).timestamp() - now
        )
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _LONGEST_RETRY_AFTER)


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _cause(error: Exception) -> str:
    """In our own words, since a library's may quote the URL or what the server sent."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ssl.SSLCertVerificationError):
            return f"its certificate was refused: {inner.verify_message}"
        if isinstance(inner, ssl.SSLError) and inner.reason:
            return f"TLS failed: {inner.reason}"
        inner = inner.__cause__ or inner.__context__
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return "no connection could be made"
    return "the connection ended without a valid HTTP answer"
