"""The numbered notebooks run in a real kernel. distilgpt2.ipynb downloads weights, so it is only read.

One that needs an optional module lists it under "needs" in its metadata, and is skipped where that is missing.
"""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def results(notebook):
    """For each cell, the error that it shows or the formats of what it displays."""
    return [
        [output.get("ename") or sorted(output.data) for output in cell.outputs if output.output_type != "stream"]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path.name[0].isdigit()], ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_the_kinds_of_result_that_it_was_saved_with(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    if missing := [name for name in notebook.metadata.get("needs", []) if find_spec(name) is None]:
        pytest.skip(f"it needs {', '.join(missing)}")
    saved = results(notebook)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    for name in ("AUTODIFF_EXECUTION", "MPLBACKEND"):
        environment.pop(name, None)
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path, env=environment)
    assert results(notebook) == saved


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_saved_notebook_is_valid_small_and_names_no_local_path(path):
    text = path.read_text(encoding="utf-8")
    nbformat.validate(nbformat.reads(text, as_version=4))
    assert len(text) < 150_000
    assert not re.findall(r"(?<![\w/+])/(?:home|tmp|usr|var|Users)/\S*|site-packages", text)
