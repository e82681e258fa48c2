"""examples/tour.ipynb still runs, and its saved outputs show what it promises."""

import re
from pathlib import Path

import pytest

import gpuload
import llama_cpp
import vocabularies
from files import randn, write_safetensors

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOK = Path(__file__).parent.parent / "examples" / "tour.ipynb"


def shown(notebook):
    """All that its cells printed or displayed as text, and the kinds of all their displays."""
    text = ""
    kinds = set()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            text += output.get("text", "") + data.get("text/html", "")
            kinds |= set(data)
    return text, kinds


def assert_shows_a_gguf_packed_weights_and_a_plot(notebook):
    text, kinds = shown(notebook)
    assert "<caption>Checkpoint: " in text
    assert re.search(r"QuantTensor Q\d", text) and "decodes to its dense twin: True" in text
    assert "image/png" in kinds


def test_it_runs_on_a_tiny_model(converted, tmp_path):
    model = converted("llama")
    model.write(tmp_path / "model.gguf", llama_cpp.quantized(model.tensors), **vocabularies.chat_metadata())
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), cwd=tmp_path)
    assert_shows_a_gguf_packed_weights_and_a_plot(notebook)
    chat = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert chat.outputs[-1].name == "stdout" and chat.outputs[-1].text.strip()


def test_its_outputs_are_saved_and_name_no_path():
    notebook = nbformat.read(NOTEBOOK, 4)
    assert_shows_a_gguf_packed_weights_and_a_plot(notebook)
    text, _ = shown(notebook)
    assert "Paris" in text
    assert not re.search(r"/\w+/", text)


def test_a_bar_shows_in_a_kernel_and_not_where_one_is_only_imported(tmp_path, capsys):
    pytest.importorskip("ipykernel")
    path = write_safetensors(tmp_path / "m.safetensors", {"weight": randn(2, 2)})
    gpuload.load(path, "cpu")
    assert capsys.readouterr().err == ""

    cell = nbformat.v4.new_code_cell("import gpuload; weights = gpuload.load('m.safetensors', 'cpu')")
    text, _ = shown(nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path))
    assert "gpuload: 100%" in text
