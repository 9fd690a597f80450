"""Every Python block of the README, CONTRIBUTING.md, the manual and the docstrings runs.

The blocks of one page run in order, in one namespace.
"""

import ast
import re
import textwrap

import pytest

from tests.pages import BLOCK, ROOT
from tests.routing.reference import COMPILES

SLOW = re.compile(r"compile\(|Trainer\(|from_pretrained\(")
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def texts():
    """Yield each page and docstring, with its path and the number of lines above it."""
    for page in [
        ROOT / "README.md",
        ROOT / "CONTRIBUTING.md",
        *sorted((ROOT / "docs").rglob("*.md")),
    ]:
        yield page, 0, page.read_text("utf-8"), page.relative_to(ROOT).as_posix()
    for module in sorted((ROOT / "src").rglob("*.py")):
        source = module.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if "```" in source or ">>>" in source else ():
            if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node, clean=False)):
                name = f"{module.stem}.{getattr(node, 'name', '__doc__')}"
                yield module, node.body[0].lineno - 1, text, name


TEXTS = list(texts())


@pytest.mark.parametrize(
    ("path", "above", "text"),
    [
        pytest.param(
            path, above, text, id=name, marks=pytest.mark.slow if SLOW.search(text) else ()
        )
        for path, above, text, name in TEXTS
        if BLOCK.search(text)
    ],
)
def test_examples_run(path, above, text, tmp_path, monkeypatch):
    if not COMPILES and "torch.compile(" in text and "gw.route(compiled" in text:
        pytest.skip("compiled routing needs torch 2.13")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * (above + text.count("\n", 0, block.start(1)))  # keeps the line numbers
        exec(compile(padding + textwrap.dedent(block[1]), str(path), "exec"), namespace)
    assert "gw" in namespace


def test_no_example_is_written_in_a_form_that_does_not_run():
    assert [name for *_, text, name in TEXTS if re.search(r"^ *>>> ", text, re.MULTILINE)] == []
