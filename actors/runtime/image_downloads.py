"""Fetches an image that a request names by its URL, from the hosts that --allowed-media-domains lists."""

import asyncio
from collections.abc import Collection

import aiohttp
from yarl import URL

from chairlift.engine.images.files import BadImage
from chairlift.engine.images.sources import SEND_BASE64_ADVICE

MAX_REDIRECTS = 5
MAX_URL_LENGTH = 8192
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


class ImageDownloader:
    """Errors never quote a host's reply or a redirect's target, since the client may have no right to see them."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        """Each entry is a host, which allows all its ports, or `host:port`. Subdomains are not included."""
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    def download(self, url: str, max_bytes: int, seconds: float) -> bytes:
        """Blocks, so call it on a worker thread."""
        if len(url) > MAX_URL_LENGTH:
            raise BadImage(f"has a URL of more than {MAX_URL_LENGTH:,} characters")
        try:
            return asyncio.run(asyncio.wait_for(self._follow_redirects(URL(url), max_bytes), seconds))
        except TimeoutError:
            raise BadImage("could not be fetched in time") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise BadImage(f"could not be fetched ({type(error).__name__})") from None

    async def _follow_redirects(self, url: URL, max_bytes: int) -> bytes:
        if not self._is_allowed(url):
            raise BadImage(f"is on a host that --allowed-media-domains does not list. {SEND_BASE64_ADVICE}")
        async with aiohttp.ClientSession(headers=HEADERS, auto_decompress=False) as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in REDIRECT_STATUSES:
                        return await read_file(response, max_bytes)
                    url = url.join(URL(response.headers.get("Location", "")))
                if not self._is_allowed(url):
                    raise BadImage("redirects to a host that --allowed-media-domains does not list")
        raise BadImage(f"redirects more than {MAX_REDIRECTS} times")

    def _is_allowed(self, url: URL) -> bool:
        """aiohttp is given this same parsed URL, so the host that is checked is the host that it connects to."""
        names = {url.host, f"{url.host}:{url.port}"}
        return url.scheme in ("http", "https") and not self._allowed_hosts.isdisjoint(names)


async def read_file(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise BadImage(f"could not be fetched: its host answered with the status {response.status}")
    file = bytearray()
    async for piece in response.content.iter_any():
        file += piece
        if max(len(file), response.content_length or 0) > max_bytes:
            raise BadImage(f"is larger than the {max_bytes:,} bytes that the request has left for images", "too_large")
    return bytes(file)
