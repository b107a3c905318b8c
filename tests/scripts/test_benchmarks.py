"""Most benchmarks need a GPU, so nothing else would notice that the source has moved under them."""

import ast
import importlib

import pytest

from support import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_attnbench_is_there(path):
    statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    for statement in statements:
        if statement.module.startswith("attnbench"):
            names = [alias.name for alias in statement.names]
            module = importlib.__import__(statement.module, fromlist=names)
            assert [name for name in names if not hasattr(module, name)] == []
