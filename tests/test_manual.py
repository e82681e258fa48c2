"""The manual's examples still run, and it says what the code does."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import gpuload
import llama_cpp
import vocabularies
from gpuload.cli.main import COMMANDS, main
from gpuload.formats import BLOCKS, DECODABLE
from gpuload.layout.llama_cpp.families import FAMILIES
from gpuload.layout.llama_cpp.towers import TOWERS
from gpuload.layout.schemes import METHODS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs" / "reference"
MANUAL = "".join(page.read_text() for page in PAGES)


def short_name(page):
    return str(page.relative_to(ROOT))


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def files(converted, tmp_path, monkeypatch):
    """What the examples open."""
    from onnx import TensorProto, helper, save

    model = converted("mixtral")
    shutil.copytree(model.hf, tmp_path / "my-model")
    model.write(tmp_path / "model.gguf", llama_cpp.quantized(model.tensors), **vocabularies.chat_metadata())
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if fenced(page, "python")], ids=short_name)
def test_python_examples(page, files):
    exec(compile("\n".join(fenced(page, "python")), str(page), "exec"), {})


def test_command_examples(files):
    lines = [line for page in PAGES for block in fenced(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match("gpuload (?!bench)", line)]
    assert {command[0] for command in commands} == {name for name in COMMANDS if " " not in name}
    assert [main(command) for command in commands] == [0] * len(commands)


def table_rows(page):
    """The other cells of each row of a page's tables, by the row's first cell."""
    rows = re.findall(r"^\| (.*) \|$", (REFERENCE / page).read_text(), re.MULTILINE)
    return dict(row.split(" | ", 1) for row in rows)


def test_the_gguf_page_lists_what_the_code_supports():
    rows = table_rows("gguf.md")
    for title, names in {
        "GGUF types": DECODABLE,
        "GGUF types, packed only": BLOCKS.keys() - DECODABLE,
        "GGUF architectures, with their configuration": [name for name, family in FAMILIES.items() if family.config],
        "GGUF architectures that need `config=`": [name for name, family in FAMILIES.items() if not family.config],
        "Image towers, from an `mmproj`": TOWERS,
    }.items():
        assert set(re.findall(r"`([^`]+)`", rows[title])) == set(names), title


def test_the_quantized_page_lists_every_method():
    methods = {title.strip("`") for title, cells in table_rows("quantized.md").items() if " | " in cells}
    assert methods - {"quant_method", "None: ComfyUI's single files"} == set(METHODS)


def test_troubleshooting_quotes_real_messages():
    section = (REFERENCE / "troubleshooting.md").read_text().split("## Messages")[1].split("## ")[0]
    quoted = [
        text for cell in re.findall(r'^\| (".*?") \|', section, re.MULTILINE) for text in cell[1:-1].split('", "')
    ]
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert quoted and [text for text in quoted if text not in source] == []


def test_the_api_page_is_current():
    make_page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["make_page"]
    assert (REFERENCE / "api.md").read_text() == make_page(), "run `python docs/make_api.py`"


def test_the_manual_leaves_out_no_public_name():
    names = [f"gpuload.{name}" for name in dir(gpuload)] + [f"gpuload {command}" for command in COMMANDS]
    assert [name for name in names if name not in MANUAL] == []


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "tour.ipynb"], ids=short_name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), link


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert [page for page in map(short_name, pages) if f"({page})" not in readme.read_text()] == []


def public_functions():
    for name in gpuload.__all__:
        value = getattr(gpuload, name)
        if inspect.isfunction(value):
            yield value
            continue
        inherited = {name for base in value.__bases__ for name in dir(base)}
        methods = inspect.getmembers(value, inspect.isroutine)
        yield from (method for name, method in methods if name not in inherited and not name.startswith("_"))


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda function: function.__qualname__)
def test_help_names_every_argument(function):
    text = inspect.getdoc(gpuload.load if function is gpuload.stream else function)
    arguments = inspect.signature(function).parameters.keys() - {"self"}
    assert text and [name for name in arguments if name not in text] == []
