"""Effects that are one HTTP request each, sent once, with no more concluded than the answer proves."""

import inspect
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, overload
from urllib.parse import quote

import anyio
import httpx
import msgspec

from rescind import _values
from rescind._effects.effect import Effect, Operation, effect
from rescind._effects.invoke import describe, is_async
from rescind._errors import NotCommitted
from rescind.targets import _http_protocol as protocol
from rescind.targets.http import _evidence as evidence
from rescind.targets.http import _requests as requests
from rescind.targets.http._evidence import Result
from rescind.targets.http._requests import Path, Request
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Absent, Finding, Unknown

__all__ = ["Request", "Service"]

P = ParamSpec("P")
Describes = Callable[Concatenate[Operation, P], Request]
Params = Mapping[str, Any]

_READ_SECONDS = 30
_CONNECT_SECONDS = 10
_MOST_PAGES = 100


class Service:
    """An HTTP API at `url`, to declare effects on. It holds no connection, so it needs no closing.

    `headers` go with every request, seals included; a function is called afresh for each. `sealable` says
    that the service answers seals, as one behind `rescind.targets.asgi.Sealable` does, and gives each effect
    a seal. `tls` is the context for HTTPS, and `proxy` is the URL of a proxy.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | Callable[[], Mapping[str, str]] | None = None,
        sealable: bool = False,
        tls: ssl.SSLContext | None = None,
        proxy: str | None = None,
    ) -> None:
        if not isinstance(sealable, bool):
            raise Invalid(f"sealable must be True or False, not {sealable!r}")
        self._url, self._sealable = requests.base_url(url), sealable
        self._headers = headers if callable(headers) else requests.checked(headers or {}).copy
        if not isinstance(tls, ssl.SSLContext | None):
            raise Invalid(f"tls must be an ssl.SSLContext, not {type(tls).__name__}")
        self._tls = tls or httpx.create_ssl_context()
        try:
            self._proxy = None if proxy is None else httpx.Proxy(proxy)
        except (ValueError, TypeError, httpx.InvalidURL):
            raise Invalid("proxy must be a URL such as http://host:3128") from None

    @overload
    def effect(self, function: Describes[P], /) -> Effect[P, Any]: ...
    @overload
    def effect(
        self, /, *, refusals: Iterable[int] = ..., result: Result = ..., **options: Any
    ) -> Callable[[Describes[P]], Effect[P, Any]]: ...
    def effect(
        self,
        function: Describes[P] | None = None,
        /,
        *,
        refusals: Iterable[int] = (412,),
        result: Result = evidence.body_of,
        **options: Any,
    ) -> Any:
        """Declare an effect from a function that returns its `Request` and does nothing else.

        `refusals` are the statuses by which this endpoint says that it changed nothing, and `result`
        reads a 2xx response. The other options are those of `rescind.effect`.
        """
        if function is not None and not callable(function):
            raise Invalid(f"effect takes its options by name, as in effect(name={function!r})")
        declare: Callable[[Describes[P]], Any] = self._declarer(effect(**options), refusals, result)
        return declare if function is None else declare(function)

    def compensation(
        self, effect: Effect[P, Any], *, refusals: Iterable[int] = (412,), result: Result = evidence.body_of
    ) -> Callable[[Describes[P]], Effect[P, Any]]:
        """Declare the request that undoes `effect`, in the same way as `Service.effect`."""
        if not isinstance(effect, Effect):
            raise Invalid("compensation takes the effect to undo, as in @service.compensation(charge)")
        return self._declarer(effect.compensate, refusals, result)

    async def get(self, path: Path, *, params: Params | None = None) -> httpx.Response:
        """Send a GET with the service's headers, and return the response whatever its status.

        Safe to cancel.
        """
        return await self._read(requests.locate(self._url, path, params))

    async def etag(self, path: Path, *, params: Params | None = None) -> str:
        """Return a resource's present ETag, for use in an effect's `read_state`."""
        response = (await self.get(path, params=params)).raise_for_status()
        if "etag" not in response.headers:
            raise Invalid(f"{response.url.path} has no ETag, so a write cannot be bound to its state")
        return requests.strong_etag(response.headers["etag"])

    async def probe(
        self,
        path: Path,
        *,
        params: Params | None = None,
        find: Result | None = None,
        more: Callable[[httpx.Response], Params | None] | None = None,
    ) -> Finding:
        """Look for an operation, for an effect's `probe`.

        Without `find`, `path` is a resource that exists just if the operation landed. With it, `path` is
        a listing: `find` gives the result or a `Finding` from one page, or None. Pages follow `Link`
        headers, or else `more`, which gives the parameters to add for the next page, or None.
        """
        url = requests.locate(self._url, path, params)
        for _ in range(_MOST_PAGES):
            page = await self._read(url)
            # A listing's 404 is a wrong path or a lack of access, and says nothing of what it lists.
            if page.status_code == 404 and find is None:
                return Absent()
            if page.status_code != 200:
                return evidence.unknown(page)
            if find is None:
                return evidence.as_finding(evidence.body_of(page))
            if (found := find(page)) is not None:
                return evidence.as_finding(found)
            if more and (following := more(page)):
                url = url.copy_merge_params(following)
            elif not more and "next" in page.links:
                url = url.join(page.links["next"]["url"])
            else:
                return Absent()
            if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
                return Unknown("the next page is at another origin, which is not sent the credentials")
        return Unknown(f"it is not in the first {_MOST_PAGES} pages, and there are more")

    def _declarer(
        self, register: Callable[[Any], Any], refusals: Iterable[int], result: Result
    ) -> Callable[[Describes[P]], Effect[P, Any]]:
        refused = protocol.refusals_of(refusals)
        if not callable(result) or is_async(result):
            raise Invalid("result must be a plain function of the response")

        def declare(function: Describes[P]) -> Effect[P, Any]:
            if not callable(function) or is_async(function):
                raise Invalid("an HTTP effect is a plain function that returns a Request")

            async def send(op: Operation, /, *args: Any, **kwargs: Any) -> Any:
                response = await self._send(op, _described(function(op, *args, **kwargs)), made._spec.timeout)
                return evidence.of_request(response, refused, result, sealable=self._sealable)

            async def seal(op: Operation, /, *args: Any, **kwargs: Any) -> Finding:
                response = await self._seal(op, _described(function(op, *args, **kwargs)))
                return evidence.of_seal(response, result)

            _pass_for(send, function)
            made: Effect[P, Any] = register(send)
            if self._sealable:
                # So that the ledger knows a retry that was handed the stored response for the same change.
                made._spec = msgspec.structs.replace(made._spec, idempotent=True)
                made.seal(seal)
            return made

        return declare

    async def _send(self, op: Operation, request: Request, timeout: float) -> httpx.Response:
        try:
            # Even if this process does not seal: a later release may, and must find the request on record.
            headers = self._common_headers() | _key(op) | {protocol.ATTEMPT: str(op.attempt)}
            if op.state is not None:
                headers["if-match"] = requests.strong_etag(op.state)
            built = requests.build(self._url, request, headers)
        except Exception as error:
            raise NotCommitted(f"nothing was sent: {describe(error)}") from error
        try:
            # A connect must fail before the effect's timeout does, or its proof would be lost.
            return await self._exchange(built, min(_CONNECT_SECONDS, timeout / 2))
        except evidence.NEVER_SENT as error:
            raise NotCommitted(f"nothing was sent, since connecting failed: {describe(error)}") from error

    async def _seal(self, op: Operation, request: Request) -> httpx.Response:
        bare = replace(request, method=protocol.SEAL_METHOD, json=None, form=None, content=None)
        headers = self._common_headers() | _key(op) | {protocol.SEAL: str(op.attempt)}
        return await self._exchange(requests.build(self._url, bare, headers))

    async def _read(self, url: httpx.URL) -> httpx.Response:
        headers = self._common_headers() | {"cache-control": "no-cache"}
        with anyio.fail_after(_READ_SECONDS):
            return await self._exchange(httpx.Request("GET", url, headers=headers))

    def _common_headers(self) -> dict[str, str]:
        # Servers weaken an ETag when they compress.
        return {"user-agent": "rescind", "accept-encoding": "identity"} | requests.checked(self._headers())

    async def _exchange(self, request: httpx.Request, connect: float = _CONNECT_SECONDS) -> httpx.Response:
        """The caller sets the deadline.

        A bare transport has no redirects, authentication flows or retries to send twice with. It is a new
        one each time because a kept connection that proves to be dead looks like a lost answer.
        """
        request.extensions["timeout"] = {"connect": connect}
        async with httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, retries=0) as transport:
            response = await transport.handle_async_request(request)
            response.request = request
            await response.aread()
        return response


def _key(op: Operation) -> dict[str, str]:
    return {protocol.KEY: quote(op.idempotency_key, safe="")}


def _described(value: object) -> Request:
    # Not `NotCommitted`: a function that returns something else may have sent a request of its own.
    if not isinstance(value, Request):
        raise Invalid(f"an HTTP effect returns a rescind.targets.http.Request, not {type(value).__name__}")
    return value


def _pass_for(wrapper: Any, function: Callable[..., Request]) -> None:
    """Take its name and arguments, but not its return type, into which recorded results would be read."""
    wrapper.__name__ = wrapper.__qualname__ = getattr(function, "__name__", "")
    wrapper.__module__, wrapper.__doc__ = function.__module__, function.__doc__
    wrapper.__signature__ = inspect.signature(function).replace(return_annotation=Any)
    wrapper.__annotations__ = _values.annotations_of(function) | {"return": Any}
