"""Fetch a picture that a row gives as a URL."""

from contextlib import closing
from functools import cached_property, partial

import httpx2

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.time_limits import TimeLimitError, in_a_thread

SECONDS = 30
MAX_REDIRECTS = 5


class Downloader:
    """Fetches over HTTP or HTTPS, within a time limit and a number of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def fetch(self, url: str) -> bytes:
        """Return what is at a URL, or more than the most bytes of it. An error does not repeat the URL."""
        try:
            content = in_a_thread(partial(self._read, url), SECONDS).result()
        except (TimeLimitError, httpx2.TimeoutException):
            raise UsageError(f"it took longer than {SECONDS} seconds") from None
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, UnicodeError, OverflowError):
            raise UsageError("it is, or leads to, no valid http or https URL") from None
        except (httpx2.HTTPError, OSError) as error:
            raise UsageError(brief(error, 80) or type(error).__name__) from None
        assert isinstance(content, bytes)
        return content

    @cached_property
    def _client(self) -> httpx2.Client:
        # Without idle connections there is nothing to close.
        return httpx2.Client(timeout=SECONDS, limits=httpx2.Limits(max_keepalive_connections=0))

    def _read(self, url: str) -> bytes:
        """Follow redirects here, since the client would read the body of each without a limit."""
        request = self._client.build_request("GET", url)
        for _ in range(MAX_REDIRECTS + 1):
            with closing(self._client.send(request, stream=True)) as reply:
                if reply.next_request is None:
                    require(reply.is_success, f"the server answered with {reply.status_code}")
                    return self._body(reply)
                request = reply.next_request
        raise UsageError(f"it is redirected more than {MAX_REDIRECTS} times")

    def _body(self, reply: httpx2.Response) -> bytes:
        content = bytearray()
        for part in reply.iter_bytes():
            content += part
            if len(content) > self._max_bytes:
                break
        return bytes(content)
