"""Fetching images by URL. Every URL here, allowed or not, leads to a loopback server of the test's own."""

import gzip

import pytest

from chairlift.actors.runtime.image_downloads import MAX_REDIRECTS, ImageDownloader
from chairlift.engine.images.files import BadImage
from tests.support.image_host import serving

FILE = b"picture" * 100


@pytest.fixture
def allowed():
    with serving(FILE) as server:
        yield server


@pytest.fixture
def other():
    with serving(FILE) as server:
        yield server


def download(server, path, max_bytes=10_000, seconds=60):
    return ImageDownloader([server.host]).download(f"http://{server.host}{path}", max_bytes, seconds)


def test_a_file_is_fetched_through_redirects_on_allowed_hosts(allowed, other):
    assert download(allowed, "/redirect?/redirect?/file") == FILE
    any_port = ImageDownloader(["127.0.0.1"])
    assert any_port.download(f"http://{allowed.host}/redirect?http://{other.host}/file", 10_000, 60) == FILE


def test_a_host_that_is_not_listed_gets_no_request(allowed, other):
    urls = [
        f"http://{other.host}/file",
        f"http://{allowed.host}@{other.host}/file",
        f"http://{other.host}/file#@{allowed.host}",
        f"http://localhost:{allowed.server_port}/file",
        f"http://{allowed.host}/redirect?http://{other.host}/file",
        f"http://{allowed.host}/redirect?//{other.host}/file",
        f"http://{allowed.host}/redirect?ftp://{allowed.host}/file",
    ]
    for url in urls:
        with pytest.raises(BadImage, match="--allowed-media-domains does not list"):
            ImageDownloader([allowed.host]).download(url, 10_000, 60)
    assert other.paths == []
    assert "/file" not in allowed.paths


def test_redirects_size_and_time_are_bounded(allowed):
    with pytest.raises(BadImage, match="redirects more than"):
        download(allowed, "/redirect")
    assert len(allowed.paths) == 1 + MAX_REDIRECTS
    for path in ("/file", "/endless"):
        with pytest.raises(BadImage, match="larger than") as refusal:
            download(allowed, path, max_bytes=len(FILE) - 1)
        assert refusal.value.code == "too_large"
    assert download(allowed, "/compressed") == gzip.compress(bytes(1 << 20), mtime=0)
    with pytest.raises(BadImage, match="in time"):
        download(allowed, "/slow", seconds=0.1)


def test_an_error_gives_the_status_and_nothing_else_of_the_answer(allowed):
    with pytest.raises(BadImage, match=r"the status 404$"):
        download(allowed, "/missing")
