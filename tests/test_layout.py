"""The package's own rules: layers import downwards, and the manual names everything public."""

import ast
import graphlib
from pathlib import Path

import jaxgp

PACKAGE = Path(jaxgp.__file__).parent
LAYERS = [
    {"checks", "errors", "files", "frames", "inputs", "printing", "pytrees", "version"},
    {"archive", "compiling", "linalg"},
    {"tracing"},
    {"models", "layers", "jacobians", "likelihoods"},
    {"observations", "kernels"},
    {"limits"},
    {"training"},
    {"inference"},
    {"analysis"},
    {"data", "storage", "plots"},
    {"recipe"},
    {"estimators", "runner", "__main__", "__init__"},
    {"studies"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports():
    """(importing file, imported name) for every import in the package."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(PACKAGE), prefix + alias.name


def test_imports_point_down():
    upward = [
        f"{path} imports {name}"
        for path, name in imports()
        if name.startswith("jaxgp.")
        and HEIGHT.get(name.split(".")[1], HEIGHT["__init__"])
        > HEIGHT[path.parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        parts = name.split(".")[1:]
        while parts and not any(
            PACKAGE.joinpath(*parts[:-1], parts[-1] + end).exists()
            for end in (".py", "/__init__.py")
        ):
            parts.pop()
        return ".".join(parts)

    graph = graphlib.TopologicalSorter()
    for path, name in imports():
        importer = ".".join(part for part in path.with_suffix("").parts if part != "__init__")
        if name.startswith("jaxgp.") and module_of(name) != importer:
            graph.add(importer, module_of(name))
    graph.prepare()  # raises CycleError, which names the circle


def test_one_module_asks_which_backend_runs():
    askers = {
        path.name for path in PACKAGE.rglob("*.py") if "default_backend" in path.read_text("utf-8")
    }
    assert askers == {"backend.py", "execute.py"}  # the command picks a floating type by it


def test_one_module_touches_jax_internals():
    users = {
        (path.as_posix(), name)
        for path, name in imports()
        if name.startswith(("jax.extend", "jax._src"))
    }
    assert users == {("tracing/program.py", "jax.extend.core")}


def test_the_api_page_names_every_export():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    listed = {line.rpartition(".")[2] for line in page.splitlines() if line.startswith(":::")}
    by_name = {"analysis": jaxgp.analysis, "data": jaxgp.data, "training": jaxgp.training}
    exports = {
        name for module in (jaxgp, jaxgp.estimators, *by_name.values()) for name in module.__all__
    }
    assert exports - listed == {"__version__", *by_name}
