"""Tables as plain text, for the `describe` calls."""

from collections.abc import Sequence


class Description(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
