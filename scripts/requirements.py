"""Prints the requirements of the extras that are named, or of "core". `--lowest` pins each to its floor."""

import sys
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
groups = {"core": project["dependencies"], **project["optional-dependencies"]}
for name in sys.argv[1:]:
    for requirement in () if name == "--lowest" else groups[name]:
        print(requirement.replace(">=", "==", 1) if "--lowest" in sys.argv else requirement)
