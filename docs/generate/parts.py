"""Generated parts of a page that is otherwise written by hand."""

from collections.abc import Callable

from docs.generate import DOCS


def with_part(page: str, name: str, text: str) -> str:
    """The page, with `text` between the comments `<!-- name -->` and `<!-- /name -->`."""
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    return f"{page[: page.index(start)]}{start}\n{text}\n\n{page[page.index(end) :]}"


def with_parts(path: str, *parts: Callable[[], str]) -> str:
    """The page at `path`, with each function's result as the part of that function's name."""
    page = (DOCS / path).read_text(encoding="utf-8")
    for part in parts:
        page = with_part(page, part.__name__, part())
    return page
