"""The documentation's code runs, and its links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import pypace
import snippets
from helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGE_CASES = [
    case
    for page in PAGES
    if (blocks := snippets.python_blocks(page))
    for case in snippets.cases(page, "\n".join(blocks))
]


@pytest.mark.parametrize(("page", "on_gpu"), PAGE_CASES)
def test_python_blocks(page, on_gpu, tmp_path):
    """The blocks of a page share one namespace."""
    blocks = snippets.runnable(snippets.python_blocks(page), on_gpu)
    if not blocks:
        pytest.skip("every block needs a GPU or a package that is not here")
    script = tmp_path / "page.py"
    script.write_text("".join(f"exec(compile({b!r}, {str(page)!r}, 'exec'))\n" for b in blocks))
    run_python(script, cwd=tmp_path, env=snippets.environment(on_gpu))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def modules_with_examples():
    root = Path(pypace.__file__).parent
    for path in sorted(root.rglob("*.py")):
        if ">>> " in path.read_text():
            parts = path.relative_to(root.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstring_examples(name, tmp_path, monkeypatch):
    if name.startswith("pypace.torch"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    outcome = doctest.testmod(importlib.import_module(name), optionflags=flags)
    assert outcome.failed == 0 < outcome.attempted
