"""Write docs/reference/api.md from the public signatures and docstrings: `python docs/make_api.py`."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import gpuload
import gpuload.onnx
import gpuload_kernels

PAGE = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """\
<!-- fmt:off -->
# API

These names are public, and every other module is private. `python docs/make_api.py` writes this page from their
signatures and docstrings."""

SECTIONS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}  # those that list names


def public_objects():
    """Every public function and class by its full name, with the functions first."""
    objects = {f"gpuload.{name}": getattr(gpuload, name) for name in gpuload.__all__}
    objects = dict(sorted(objects.items(), key=lambda item: (inspect.isclass(item[1]), item[0])))
    objects["gpuload.onnx.Session"] = gpuload.onnx.Session
    objects["gpuload_kernels.dequantize"] = gpuload_kernels.dequantize
    return objects


def format_call(name, function):
    """How a function is called, without the annotations: `name(a, b=None)`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    call = textwrap.fill(f"{name}{inspect.Signature(bare)}".replace("'", '"'), 110, subsequent_indent="    ")
    return f"```py\n{call}\n```"


def format_paragraph(paragraph):
    """One paragraph of a Google-style docstring, as Markdown."""
    if paragraph.startswith("    "):
        return f"```py\n{textwrap.dedent(paragraph)}\n```"
    section = re.fullmatch(r"(\w+):\n(    .*)", paragraph, re.DOTALL)
    if not section:
        return paragraph
    title, body = section[1], textwrap.dedent(section[2])
    if title in SECTIONS:
        entries = re.sub(r"^([\w*, ]+?): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
        return f"{SECTIONS[title]}:\n\n{entries}"
    return format_paragraph(section[2]) if title.startswith("Example") else f"{title}: {body}"


def format_docstring(documented):
    paragraphs = re.split(r"\n\n+", inspect.getdoc(documented))
    text = "\n\n".join(map(format_paragraph, paragraphs))
    return text.replace("\n```\n\n```py\n", "\n\n")  # an example with a blank line in it is still one example


def list_fields(cls):
    """A line for each field of a record that its docstring does not list, with the comment beside that field."""
    names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in getattr(cls, "_fields", names):
        if not name.startswith("_") and f"    {name}: " not in inspect.getdoc(cls):
            comment = re.search(rf"^    {name}: .*  # (.*)", inspect.getsource(cls), re.MULTILINE)
            yield f"- `{name}`: {comment[1]}" if comment else f"- `{name}`"


def own_members(cls):
    """A class's public members. A method that overrides a base class's counts only if it documents its arguments."""
    inherited = {name for base in cls.__bases__ for name in dir(base)}
    members = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
    return {
        name: member
        for name, member in members.items()
        if name not in inherited or isinstance(member, property) or "Args:" in (member.__doc__ or "")
    }


def describe_class(name, cls):
    if "Args:" in inspect.getdoc(cls):  # the others are made only by gpuload
        yield format_call(name, cls.__init__)
    yield format_docstring(cls)
    members = own_members(cls)
    properties = {key: member for key, member in members.items() if isinstance(member, property)}
    lines = [f"- `{key}`: {' '.join(inspect.getdoc(member).split())}" for key, member in properties.items()]
    if attributes := [*list_fields(cls), *lines]:
        yield "Attributes:\n\n" + "\n".join(attributes)
    for key, member in members.items():
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from (f"### {cls.__name__}.{key}", format_call(key, member), format_docstring(member))


def make_page():
    objects = public_objects()
    links = [f"[`{name.removeprefix('gpuload.')}`](#{name.replace('.', '').lower()})" for name in objects]
    blocks = [INTRODUCTION, ",\n".join(links)]
    for name, value in objects.items():
        blocks.append(f"## {name}")
        if inspect.isclass(value):
            blocks += describe_class(name, value)
        else:
            blocks += format_call(name, value), format_docstring(value)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(make_page())
