"""The manual's examples run, its configs are valid, and its links lead somewhere."""

import re
import tomllib
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

from jaxgp.runner.config import read_config
from tests.marks import quick_only

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Each fenced block, padded with blank lines so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


EXAMPLES = {page.name: page for page in PAGES if blocks(page, "python")}


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def new_session(tmp_path, monkeypatch):
    """An empty folder and JAX's own defaults, as a reader would have them."""
    monkeypatch.chdir(tmp_path)
    defaults = {"jax_enable_x64": False, "jax_numpy_rank_promotion": "allow"}
    before = {name: getattr(jax.config, name) for name in defaults}
    for name, value in defaults.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    pyplot.close("all")


@pytest.mark.parametrize("name", quick_only(EXAMPLES, "README.md", "inputs.md", "saving.md"))
@pytest.mark.usefixtures("new_session")
def test_examples_run(name):
    run(EXAMPLES[name], pretrained=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "pretrained.md"])
@pytest.mark.usefixtures("new_session")
def test_examples_with_pretrained_models_run(name):
    pytest.importorskip("torchax", reason="the extra `torch` is not installed")
    run(EXAMPLES[name], pretrained=True)


def run(page, *, pretrained):
    namespace = {"__name__": __name__}
    for block in blocks(page, "python"):
        if ("from_torch(" in block) == pretrained:
            exec(compile(block, str(page), "exec"), namespace)


@pages_with("toml")
def test_configs_are_valid(page, tmp_path):
    for block in blocks(page, "toml"):
        document = tomllib.loads(block)
        if "task" in document:
            (tmp_path / document.get("data", {}).get("path", "unused")).touch()
            (tmp_path / "config.toml").write_text(block, encoding="utf-8")
            assert read_config(tmp_path / "config.toml").task == document["task"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_configs_exist(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    paths = [page.parent / link for link in re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", prose)]
    paths += [ROOT / name for name in re.findall(r"configs/[\w-]+\.toml", text)]
    assert [str(path) for path in paths if not path.exists()] == []
