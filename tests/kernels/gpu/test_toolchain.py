import sys

import pytest

from chairlift.kernels.gpu import toolchain


@pytest.fixture
def headers(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "python_headers", lambda: tmp_path)
    return tmp_path / "Python.h"


def test_one_message_names_the_compiler_and_the_headers(headers, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    message = toolchain.missing_build_tools()
    assert all(part in message for part in ("a C compiler (gcc or clang)", str(headers), "apt-get install"))


def test_the_compiler_that_cc_names_is_the_one_that_counts(headers, monkeypatch):
    headers.touch()
    monkeypatch.setenv("CC", sys.executable)
    assert toolchain.missing_build_tools() is None
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no-such-compiler" in toolchain.missing_build_tools()
    assert "Python.h" not in toolchain.missing_build_tools()
