"""Builds the manual as a site: `make docs`. The settings and the navigation are in docs/site.yml."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
