from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from keras_ese.common.notebook import Report

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_displays_images(path, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_ESE_QUICK", "1")
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2


def test_report_html_escapes_names():
    html = Report({"<b>": ["<i>", 0.123456]})._repr_html_()
    assert "&lt;b&gt;" in html and "&lt;i&gt;<br>0.1235" in html
