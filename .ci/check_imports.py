"""Fail on an import cycle between source files, or on an import of a test module.

Imports inside functions and under `TYPE_CHECKING` count. import-linter's `acyclic_siblings`
contract compares siblings only, so it misses a cycle through a package's `__init__.py`.
"""

import ast
import sys
from pathlib import Path

import grimp

ROOT = Path(__file__).resolve().parent.parent


def cycles():
    graph = grimp.build_graph("gradwire", cache_dir=None)
    for module in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(module)):
            if back := graph.find_shortest_chain(imported, module):
                yield "Import cycle: " + " -> ".join([module, *back])
                graph.remove_import(importer=module, imported=imported)  # report each cycle once


def imports_of_test_modules():
    for path in sorted((ROOT / "tests").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(a.name for a in node.names)]
                if any(part.startswith("test_") for name in names for part in name.split(".")):
                    where = f"{path.relative_to(ROOT)}:{node.lineno}"
                    yield f"{where} imports a test module. Move what they share to a plain module."


if __name__ == "__main__":
    sys.exit("\n".join([*cycles(), *imports_of_test_modules()]) or None)
