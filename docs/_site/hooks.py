"""Brings the changelog and the examples into the site, so that the same links serve there and in the repository."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in [ROOT / "CHANGELOG.md", *filter(Path.is_file, (ROOT / "examples").iterdir())]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    # In a table's code, GitHub needs a pipe escaped, and MkDocs would show the backslash.
    return markdown.replace("\\|", "|").replace("](../", "](").replace("](docs/", "](")
