"""Generated parts of a page that is otherwise written by hand."""

from collections.abc import Callable

from docs.generate import DOCS


def with_parts(path: str, *parts: Callable[[], str]) -> str:
    """The page, with each function's result between the comments `<!-- its_name -->` and `<!-- /its_name -->`."""
    text = (DOCS / path).read_text(encoding="utf-8")
    for part in parts:
        start, end = f"<!-- {part.__name__} -->\n", f"<!-- /{part.__name__} -->"
        text = f"{text[: text.index(start)]}{start}\n{part()}\n\n{text[text.index(end) :]}"
    return text
