"""One self-contained HTML page of a run's results."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from html import escape

from jaxgp.runner.folder import Exhibit
from jaxgp.runner.tables import Table, display

MOST_ROWS = 60

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
         max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
  figure { margin: 2rem 0; }
  figcaption, footer { color: #555; margin: .4rem 0; }
  img { max-width: 100%; }
  .scroll, pre { overflow-x: auto; }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
  th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap; }
  th { border-bottom: 2px solid #222; }
  td { border-bottom: 1px solid #ddd; }
  .text { text-align: left; }
  pre { background: #f4f4f4; padding: 1rem; }
</style>"""


def render_report(
    title: str, exhibits: Sequence[Exhibit], config: str, versions: Mapping[str, str]
) -> str:
    """The page. All text is escaped, and the page may load and run nothing."""
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    parts = [
        _HEAD,
        f"<title>{escape(title)}</title>",
        f"<h1>{escape(title)}</h1>",
        *map(_exhibit, exhibits),
        f"<h2>Config</h2>\n<pre>{escape(config)}</pre>",
        f"<footer>{escape(software)}</footer>\n</html>\n",
    ]
    return "\n".join(parts)


def _exhibit(exhibit: Exhibit) -> str:
    caption = escape(exhibit.caption)
    if exhibit.png is not None:
        source = f"data:image/png;base64,{base64.b64encode(exhibit.png).decode()}"
        content = f'<img src="{source}" alt="{caption}">'
    elif exhibit.table is not None:
        content = _table(exhibit.table)
        if len(exhibit.table.rows) > MOST_ROWS:
            caption += (
                f" The first {MOST_ROWS} of the {len(exhibit.table.rows)} rows"
                f" in {escape(str(exhibit.file))}."
            )
    else:
        return f"<p>{caption}</p>"
    return f"<figure>\n<figcaption>{caption}</figcaption>\n{content}\n</figure>"


def _table(table: Table) -> str:
    classes = [' class="text"' if text else "" for text in table.text_columns()]

    def row(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(classes, cells, strict=True)
        return "".join(f"<{tag}{kind}>{escape(display(cell))}</{tag}>" for kind, cell in pairs)

    rows = [row("th", table.columns), *(row("td", cells) for cells in table.rows[:MOST_ROWS])]
    body = "\n".join(f"<tr>{cells}</tr>" for cells in rows)
    return f'<div class="scroll"><table>\n{body}\n</table></div>'
