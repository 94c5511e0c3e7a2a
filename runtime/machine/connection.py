"""HTTP calls to one server. Whatever goes wrong becomes a `ServerError` that holds no credentials."""

import asyncio
import ipaddress
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Json

MAX_REPLY_BYTES = 1 << 27
KEEP_ALIVE_SECONDS = 2  # vLLM closes an idle connection after 5, perhaps just as we use it again


class ServerError(Exception):
    """A server has failed, and may do better later. The message goes on from the server's name."""


class StatusError(ServerError):
    """A server has answered with an error, and perhaps with the seconds after which to ask again."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class UnreachableError(ServerError):
    """No connection to a server could be made."""


class SilenceError(ServerError):
    """A server has not answered in time."""


class UnsuitableError(ServerError):
    """A server works, but is not the one that this run needs. Asking again would not help."""


@dataclass(frozen=True)
class Address:
    """Where a server is. `url` is safe to show."""

    url: str
    login: tuple[str, str] | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, given: str, setting: str, key_variable: str, *, as_api_root: bool = False) -> "Address":
        """Read the URL of a setting. A final /v1 is dropped, but `as_api_root` keeps the path, or else adds that."""
        form = f"{setting} takes addresses such as http://127.0.0.1:8000"
        which = "this one" if as_api_root else "one of them"
        try:
            url = httpx2.URL(given.strip())
        except httpx2.InvalidURL:
            raise UsageError(f"{form}, and {which} is no URL.") from None
        require(url.scheme in ("http", "https") and url.host, f"{form}, and {which} lacks the scheme or the host.")
        require(not url.query and not url.fragment, f"{form}, without a ? or a #. A key goes in {key_variable}.")
        require(0 < (1 if url.port is None else url.port) < 1 << 16, f"{form}, and {which} has no valid port.")
        path = url.path.rstrip("/")
        path = (path or "/v1") if as_api_root else path.removesuffix("/v1")
        return cls(
            f"{url.scheme}://{url.netloc.decode()}{path}", (url.username, url.password) if url.userinfo else None
        )

    @property
    def is_loopback(self) -> bool:
        """Whether it names this machine, as a proxy could not."""
        host = httpx2.URL(self.url).host
        with suppress(ValueError):
            number = ipaddress.ip_address(host)
            return number.is_loopback or number.is_unspecified
        return host.rstrip(".").rpartition(".")[2] == "localhost"


class Connection:
    """Calls one server.

    Args:
        seconds: The time limit of a call.
        key_variable: The environment variable that holds the server's key, if it has one.
        heeds_proxies: Whether the environment's proxies and certificates apply. For this machine they never do.
    """

    def __init__(self, address: Address, seconds: float, key_variable: str, *, heeds_proxies: bool = True) -> None:
        self._key_variable = key_variable
        self.url = address.url
        self._seconds = seconds
        key = os.environ.get(key_variable, "").strip()
        require(key.isascii() and key.isprintable(), f"{key_variable} must be one line of ASCII.")
        self._secrets = [secret for secret in (key, address.login and address.login[1]) if secret]
        try:
            self._client = httpx2.AsyncClient(
                auth=address.login,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=None,
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
                trust_env=heeds_proxies and not address.is_loopback,
            )
        except (httpx2.InvalidURL, ImportError, OSError, ValueError):  # whose message may hold the proxy's password
            raise UsageError(
                f"The environment's proxy or certificates cannot be used for {self.url}. Check HTTPS_PROXY, "
                "HTTP_PROXY, ALL_PROXY and SSL_CERT_FILE. A SOCKS proxy needs: pip install 'httpx2[socks]'"
            ) from None

    async def get(self, path: str) -> Any:
        """Return the JSON at a path."""
        return _parsed(await self.text(path), path)

    async def text(self, path: str) -> str:
        """Return the text at a path."""
        return await self._timed("GET", path, None)

    async def post(self, path: str, body: Json | None = None) -> None:
        """Have the server do something."""
        await self._timed("POST", path, body)

    async def ask(self, path: str, body: Json, *, timed: bool = True) -> Any:
        """Post a question, and return the JSON of the reply. Without `timed`, the caller must bound the wait."""
        return _parsed(await (self._timed if timed else self._call)("POST", path, body), path)

    async def aclose(self) -> None:
        """Close the sockets."""
        await self._client.aclose()

    async def _timed(self, method: str, path: str, body: Json | None) -> str:
        try:
            async with asyncio.timeout(self._seconds):
                return await self._call(method, path, body)
        except TimeoutError:
            raise SilenceError(f"did not answer {route(path)} within {self._seconds:g} seconds") from None

    async def _call(self, method: str, path: str, body: Json | None) -> str:
        content = bytearray()
        try:
            async with self._client.stream(method, self.url + path, json=body) as reply:
                async for part in reply.aiter_bytes():
                    content += part
                    if len(content) > MAX_REPLY_BYTES:
                        raise ServerError(f"sent an endless reply to {route(path)}")
        except httpx2.ConnectError as error:
            raise UnreachableError(f"cannot be reached ({self.quoted(error)})") from None
        except httpx2.ProxyError as error:
            raise UnreachableError(f"cannot be reached through the proxy ({self.quoted(error)})") from None
        except (httpx2.HTTPError, OSError):
            raise ServerError(f"broke off during {route(path)}") from None
        text = content.decode(errors="replace")
        if reply.status_code in (401, 403):
            raise UnsuitableError(f"refuses our credentials. Set {self._key_variable} to its key")
        if not reply.is_success:
            message = f"answered {route(path)} with {reply.status_code} ({self.quoted(_complaint(text))})"
            raise StatusError(message, reply.status_code, _seconds_until(reply.headers.get("Retry-After", "")))
        return text

    def quoted(self, foreign: object, limit: int = 160) -> str:
        """Turn what the server said into one short line without our credentials."""
        text = str(foreign)
        for secret in self._secrets:
            text = text.replace(secret, "…")
        return brief(text, limit)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Blame the server for a reply that the block cannot take apart."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise ServerError(f"sent a malformed reply to {route(path)}") from None


def _parsed(text: str, path: str) -> Any:
    with reading(path):
        return json.loads(text)


def _seconds_until(retry_after: str) -> float:
    """Read a Retry-After header, which holds seconds or a date. Anything else counts as 0."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(OverflowError, ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


def route(path: str) -> str:
    """Name a path in a message, without its query."""
    return path.partition("?")[0]


def _complaint(text: str) -> object:
    """Pick the message out of the OpenAI API's form of an error."""
    try:
        return json.loads(text)["error"]["message"]
    except (LookupError, RecursionError, TypeError, ValueError):
        return text
