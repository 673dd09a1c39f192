"""The rules of docs/architecture.md that a program can check."""

import ast
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "keras_ctx"
ORDER = (
    "_ops _fast_layers layers surgery applications tasks data analysis recipes export cli".split()
)


def imports():
    """Yield each module's part of the package, and the dotted name of each thing it imports."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_run_one_way_and_reach_nothing_private():
    for part, name in imports():
        assert name[:2] != ["keras", "src"]
        if (
            name[0] == "keras_ctx"
            and name[1] in ORDER
            and part not in (name[1], "__init__", "__main__")
        ):
            assert ORDER.index(name[1]) < ORDER.index(part), (part, name)
            assert not any(step.startswith("_") for step in name[2:]), (part, name)


def test_recipes_name_no_task():
    text = "".join(path.read_text("utf-8") for path in (PACKAGE / "recipes").glob("*.py"))
    assert not re.findall(r"Classification|MultiLabel|Segmentation|Detection|\"(?:val_)?top1", text)
