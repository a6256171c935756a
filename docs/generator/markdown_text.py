"""Small pieces of Markdown."""


def table(headings, rows):
    """Return a table, or nothing if there are no rows."""
    lines = [_row(cells) for cells in rows]
    return "\n".join([_row(headings), "|---" * len(headings) + "|", *lines]) if lines else ""


def _row(cells):
    on_one_line = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(on_one_line)} |"


def sentence(text):
    """Return a line of help with a capital and a full stop."""
    return text[:1].upper() + text[1:].rstrip(".") + "." if text else ""
