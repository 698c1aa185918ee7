"""The rules of docs/concepts/design.md that hold for the whole source."""

import ast
import collections
import graphlib
from pathlib import Path

import onnx_ops

PACKAGE = Path(onnx_ops.__file__).parent
TREES = {path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Each may import only from those before it.
LAYERS = (
    *("errors", "differences", "targets", "graph", "formats", "lowering", "kernels", "runtime", "aten", "passes"),
    *("exporter", "models", "demo", "cli", "__main__"),
)


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports():
    """Each as the two siblings, folders or modules, that it links."""
    for module, tree in TREES.items():
        for package, *path in (name.split(".") for name in imported_names(tree)):
            depth = next((x for x, (a, b) in enumerate(zip(module.parts, path, strict=False)) if a != b), None)
            if package == "onnx_ops" and depth is not None and module.parts[depth] != "__init__":
                yield "/".join(module.parts[: depth + 1]), "/".join(path[: depth + 1])


def test_the_top_folders_import_only_from_earlier_ones():
    assert {module.parts[0] for module in TREES} == {*LAYERS, "__init__"}
    assert not [(a, b) for a, b in imports() if b in LAYERS and LAYERS.index(b) > LAYERS.index(a)]


def test_no_folders_or_modules_import_each_other():
    needs = collections.defaultdict(set)
    for importer, imported in imports():
        needs[importer].add(imported)
    assert list(graphlib.TopologicalSorter(needs).static_order())


def test_only_the_exporter_imports_torch():
    users = {module.parts[0] for module, tree in TREES.items() if "torch" in imported_names(tree)}
    assert users == {"exporter", "demo", "cli"}


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert not [name for name, count in counts.items() if count > 1]
