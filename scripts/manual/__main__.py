"""Check the pages, copy them beside the generated reference, and have Zensical build the copy."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from scripts.manual import DOCS, ROOT, command_line, http_api, links, sdk, staging

BUILD = ROOT / "build/manual"


def entries(nav: list[Any]) -> Iterator[tuple[list[Any], str]]:
    """Each page of the navigation, with the list that it is in."""
    for entry in nav:
        if isinstance(entry, str):
            yield nav, entry
        else:
            for value in entry.values():
                yield from entries(value if isinstance(value, list) else [value])


def problems(pages: list[Path], listed: list[str]) -> Iterator[str]:
    names = {str(page.relative_to(DOCS)) for page in pages}
    yield from (f"docs/{name} is not in the navigation (docs/site.yml)" for name in sorted(names - {*listed}))
    yield from (f"docs/site.yml names {name}, which does not exist" for name in listed if name not in names)
    for page in pages:
        yield from (f"{page.relative_to(ROOT)}: broken link to {link}" for link in links.broken(page))


def main() -> None:
    config = yaml.safe_load((DOCS / "site.yml").read_text())
    sections = {page: section for section, page in entries(config["nav"])}
    if found := list(problems(sorted(DOCS.rglob("*.md")), list(sections))):
        sys.exit("\n".join(found))

    shutil.rmtree(BUILD, ignore_errors=True)
    staging.copy_manual(BUILD / "pages")
    for generator in (sdk, command_line, http_api):
        generated = {f"reference/{name}": text for name, text in generator.pages().items()}
        for name, text in generated.items():
            (BUILD / "pages" / name).parent.mkdir(exist_ok=True)
            with (BUILD / "pages" / name).open("a") as page:
                page.write(f"\n{text}\n")
        # The first is added to a page of docs/reference, and the others go beneath it in the navigation.
        first, *others = generated
        if others:
            title = (DOCS / first).read_text().partition("\n")[0].removeprefix("# ")
            sections[first][sections[first].index(first)] = {title: [first, *others]}

    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(config | {"docs_dir": "pages", "site_dir": "site"}))
    if subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD).returncode:
        sys.exit(1)
    print(f"The manual is in {BUILD.relative_to(ROOT)}/site/index.html")


main()
