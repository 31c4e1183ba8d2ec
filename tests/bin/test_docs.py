"""The manual's `python` and `sh` examples run, page by page, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import CHAIRLIFT

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The README's `bin/` commands are left out, since they are what runs these tests."""
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [(language, code) for language, code in blocks if not code.startswith("bin/")]


def pointed_at(client, code):
    """An example expects an engine at the default addresses. It gets the tests' own."""
    code = code.replace("tcp://127.0.0.1:5555", client.endpoint)
    code = code.replace("http://127.0.0.1:8000", client.url)
    return re.sub(r"^(chairlift (generate|batch) .*)", rf"\1 --connect {client.endpoint}", code, flags=re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, real_client, tmp_path):
    shell = f'set -e; chairlift() {{ {shlex.join(CHAIRLIFT)} "$@"; }}\n'
    for language, example in examples(page):
        code = pointed_at(real_client, example)
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-c", shell + code]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, code + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file
