"""MkDocs hooks, which give the site the repository's layout and take its navigation from docs/README.md."""

from pathlib import PurePosixPath

from contents import ROOT, navigation, sources  # MkDocs puts a hook's folder on the path.
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_LANGUAGES = {".py": "py", "": "text"}
# A search for a key or a metric should give its definition before the examples that use it.
_SEARCHED_FIRST = ("docs/reference/config-keys.md", "docs/reference/metrics.md")


class Listing(File):
    """A Python file or the license, shown as a page, where MkDocs would offer it as a download."""

    def is_documentation_page(self) -> bool:
        return True


def on_config(config: MkDocsConfig) -> None:
    config.nav = navigation()


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    kinds = {path: Listing if PurePosixPath(path).suffix in _LANGUAGES else File for path in sources()}
    own = [kind(path, str(ROOT), config.site_dir, config.use_directory_urls) for path, kind in kinds.items()]
    return Files([*of_theme, *own])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.src_uri in _SEARCHED_FIRST:
        page.meta["search"] = {"boost": 3}
    if not isinstance(page.file, Listing):
        return markdown
    page.meta |= {"search": {"exclude": True}, "hide": ["toc"]}
    path = PurePosixPath(page.file.src_uri)
    return f"# {path}\n\n````{_LANGUAGES[path.suffix]}\n{markdown}````\n"
