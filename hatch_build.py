"""Builds a wheel with one top-level name: `tape`, `gradients` and `backends` move inside `autodiff`.

Users' projects have modules of those names too. An editable install leaves the checkout as it is.
"""

import ast
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HOMES = {"autodiff": "autodiff", **{name: f"autodiff._{name}" for name in ("tape", "gradients", "backends")}}


def relocated(source: str, path: Path) -> str:
    """The source with its imports pointing at the packages' new homes. Every line keeps its number."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (package := (node.module or "").partition(".")[0]) in HOMES:
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(f"from {package}", f"from {HOMES[package]}", 1)
        elif isinstance(node, ast.Import):
            for package in {alias.name.partition(".")[0] for alias in node.names} & (HOMES.keys() - {"autodiff"}):
                raise ValueError(f"{path}:{node.lineno} must use `from {package} import ...`, which can be relocated")
    return "\n".join(lines)


class Relocation(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = Path(tempfile.mkdtemp())
        if version == "editable":
            return
        for package, home in HOMES.items():
            folder = self.staging / home.replace(".", "/")
            shutil.copytree(Path(self.root, package), folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        for path in self.staging.rglob("*.py"):
            text = relocated(path.read_text(encoding="utf-8"), path.relative_to(self.staging))
            path.write_text(text, encoding="utf-8")
        build_data["force_include"][str(self.staging / "autodiff")] = "autodiff"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.staging)
