"""Which addresses a webhook may be sent to. A tenant's URL must not reach the operator's own network."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

import anyio

from rescind_fence.errors import Invalid

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1"))

# Written out, since `is_global` has been wrong about several of these in Pythons that are still in use.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15"),
        *("198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
        # Azure's platform address, which looks public and leads to the host.
        "168.63.129.16/32",
        # Teredo, 6to4 and documentation.
        *("2001::/23", "2002::/16", "2001:db8::/32", "3fff::/20"),
    )
]
_GLOBAL_UNICAST = ip_network("2000::/3")
# An address in one of these leads to the IPv4 address in its last 32 bits.
_MAPPED, _NAT64 = ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")
_VET_SECONDS = 2


def networks(given: Iterable[str]) -> tuple[Network, ...]:
    """From the operator's option, each value of which may be a list with commas."""
    try:
        return tuple(ip_network(part) for value in given for part in value.replace(",", " ").split())
    except ValueError as error:
        raise Invalid(f"--webhook-allow takes networks such as 10.1.0.0/16: {error}") from None


def objection(address: Address, allowed: Sequence[Network], *, tls: bool) -> str:
    """Why nothing may be sent there, or else nothing. It never names the address."""
    if address in _MAPPED:
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in allowed):
        return ""
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    reserved = address.version == 6 and address not in _GLOBAL_UNICAST
    if reserved or any(address in network for network in _NOT_PUBLIC):
        return (
            "the host has a private, loopback, link-local or reserved address; "
            "the operator can allow its network with `rescind serve --webhook-allow`"
        )
    return "" if tls else "a public address needs https://, since messages hold users' text"


def literal(host: str) -> Address | None:
    """The address that a host is written as, in any form that a resolver takes, such as 0x7f.1."""
    with contextlib.suppress(ValueError):
        return ip_address(host)
    with contextlib.suppress(OSError):
        return IPv4Address(socket.inet_aton(host))
    return None


async def permitted(url: str, allowed: Sequence[Network]) -> list[Address]:
    """The addresses to connect to. Raises `Invalid` if all are refused, and `OSError` if there are none."""
    parts = urlsplit(url)
    found = await _resolve(parts.hostname or "")
    objections = [objection(address, allowed, tls=parts.scheme == "https") for address in found]
    if all(objections):
        raise Invalid(objections[0])
    return [address for address, why in zip(found, objections, strict=True) if not why]


async def vet(url: str, allowed: Sequence[Network]) -> None:
    """Refuse a URL early where that can be told. Each attempt is judged again, since a name can move."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_VET_SECONDS):
            await permitted(url, allowed)


async def _resolve(host: str) -> list[Address]:
    if address := literal(host):
        return [address]
    # In a thread of its own. The event loop has few for look-ups, and Redis and NATS need them too.
    found = await anyio.to_thread.run_sync(
        lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM),
        abandon_on_cancel=True,
        limiter=anyio.CapacityLimiter(1),
    )
    return list(dict.fromkeys(ip_address(place[0]) for *_, place in found))
