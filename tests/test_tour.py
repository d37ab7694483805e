"""Run the tour notebook in a real Jupyter kernel, and check what its cells show."""

import os
import re
import sys
import tempfile

import nbformat
from nbclient import NotebookClient

from tests.conftest import NEEDS_DELTA
from tests.servers import ROOT


@NEEDS_DELTA
def test_the_tour_runs_in_a_real_kernel(tmp_path, monkeypatch):
    # The notebook calls `ndspark` through the shell.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    # The path of a Unix socket has a length limit, which a folder under `tmp_path` can exceed.
    with tempfile.TemporaryDirectory() as short_folder:
        monkeypatch.setenv("TMPDIR", short_folder)
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    displays = [output.get("data", {}) for output in outputs]
    html_pages = [display["text/html"] for display in displays if "text/html" in display]
    preview, evaluation, report, gate = html_pages
    assert preview.count("<img") == 4
    assert "accuracy" in evaluation
    assert 10 <= float(re.search(r"([\d.]+)× smaller", report)[1]) < 11
    assert "accuracy" in gate

    printed = "".join(output.get("text", "") for output in outputs)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert before > 0.75
    assert after > before - 0.03
    assert "Passed: True" in printed
