"""Draws the manual's charts and fills its tables, from the JSON in benchmarks/results.

    python scripts/figures [--check]

A page marks a figure's place with the machine's folder and the figure's name:

    <!-- figures: epyc-zen5 training -->
    <!-- end -->

With --check, nothing is written, and the files that are out of date fail the command.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from charts import Chart
from comparisons import FIGURES
from saved_runs import SavedRuns

ROOT = Path(__file__).parents[2]
MARKED = re.compile(r"(<!-- figures: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def renewed_files(page: Path) -> dict[Path, str]:
    """The new text of the page and of its charts, for those that are out of date."""
    renewed = {}

    def filled(match: re.Match[str]) -> str:
        opening, machine, name, closing = match.groups()
        blocks = []
        for part in FIGURES[name](SavedRuns(ROOT / "benchmarks" / "results" / machine)):
            if isinstance(part, Chart):
                image = ROOT / "docs" / "images" / f"{machine}-{part.name}.svg"
                if not part.is_drawn_in(image):
                    renewed[image] = part.svg()
                blocks.append(f"![{part.title}]({os.path.relpath(image, page.parent)})")
            else:
                blocks.append(part)
        return "\n".join([opening, *(f"{block}\n" for block in blocks), closing])

    old = page.read_text(encoding="utf-8")
    if (new := MARKED.sub(filled, old)) != old:
        renewed[page] = new
    return renewed


def main() -> int:
    parser = argparse.ArgumentParser(description="Put the benchmarks' figures into the manual.")
    parser.add_argument("--check", action="store_true", help="Only name what is out of date.")
    only_checks = parser.parse_args().check
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    renewed = {path: text for page in pages for path, text in renewed_files(page).items()}
    for path, text in renewed.items():
        if only_checks:
            print(f"{path.relative_to(ROOT)} is out of date; run `make figures`.", file=sys.stderr)
        else:
            path.write_text(text, encoding="utf-8")
    return int(only_checks and bool(renewed))


if __name__ == "__main__":
    sys.exit(main())
