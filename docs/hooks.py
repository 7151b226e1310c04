"""What MkDocs needs to show the pages as they read in the repository."""

import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """The README is the home page, and the changelog a page beside it."""
    for name, page in {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, **_):
    """Formulas become MathML, which a browser typesets with no script."""
    typeset = lambda match: f"<p>{convert(match[1], display='block')}</p>"
    markdown = re.sub(r"^```math\n(.*?)^```", typeset, markdown, flags=re.DOTALL | re.MULTILINE)
    return markdown.replace("../README.md", "index.md")
