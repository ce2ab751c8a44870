"""Prints pip constraints for the lowest versions that pyproject.toml declares."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (each for group in project["optional-dependencies"].values() for each in group)
for requirement in dict.fromkeys([*project["dependencies"], *extras]):
    if found := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
        print(f"{found[1]}=={found[2]}")
