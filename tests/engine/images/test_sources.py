import base64
import random

import pytest

from chairlift.engine.images import sources
from chairlift.engine.images.files import BadImage

WRITERS = {
    "standard": base64.b64encode,
    "in lines, as the base64 command writes it": base64.encodebytes,
    "with Windows line ends": lambda file: base64.encodebytes(file).replace(b"\n", b"\r\n"),
    "URL-safe, without padding": lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_base64_is_read_however_it_was_written_and_wherever_its_pieces_end(writer, monkeypatch):
    monkeypatch.setattr(sources, "BASE64_PIECE_CHARACTERS", 7)
    for length in range(130):
        file = random.Random(length).randbytes(length)
        url = f"DATA:image/jpg;charset=utf-8;base64,{WRITERS[writer](file).decode()}"
        assert sources.read_source(url, download=None) == file


@pytest.mark.parametrize("text", ["b'AAAA'", "AAAAA", "AAAé"])
def test_text_that_is_not_base64_is_refused(text):
    with pytest.raises(BadImage, match="not valid base64"):
        sources.read_source(f"data:image/png;base64,{text}", download=None)


def test_a_path_is_refused_although_the_file_exists(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(b"a")
    for source in (str(path), path.as_uri()):
        with pytest.raises(BadImage, match="reads no files"):
            sources.read_source(source, download=None)
