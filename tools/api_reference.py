"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tarry
from tarry._export.program import Exported

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. The examples assume `import torch, tarry`.
`Exported` is what `tarry.export` and `tarry.load` return. For CPU tensors there is also
[`torch.compile(backend="tarry")`](compile-and-export.md).
"""


def public_names() -> Iterator[tuple[str, Any]]:
    for name in sorted(set(tarry.__all__) - {"metrics"}, key=str.lower):
        yield f"tarry.{name}", getattr(tarry, name)
    for name in tarry.metrics.__all__:
        yield f"tarry.metrics.{name}", getattr(tarry.metrics, name)
    for name, method in vars(Exported).items():
        if not name.startswith("_"):
            yield f"Exported.{name}", method


def parameters_of(entry: Any) -> list[inspect.Parameter]:
    if isinstance(entry, type) and issubclass(entry, Exception):
        return []
    found = inspect.signature(entry).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def parts_of(entry: Any) -> tuple[str, dict[str, str], str]:
    """Return a docstring's description, its arguments by name, and its example."""
    head, _, example = inspect.cleandoc(entry.__doc__).partition("\nExample:\n")
    description, _, arguments = head.partition("\nArgs:\n")
    pairs = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.MULTILINE)
    texts = {name: " ".join(text.split()) for name, text in pairs}
    return description.strip(), texts, textwrap.dedent(example)


def section(name: str, entry: Any) -> str:
    description, arguments, example = parts_of(entry)
    call = f"{name}{inspect.Signature(parameters_of(entry))}"
    listed = "\n".join(f"- `{argument}`: {text}" for argument, text in arguments.items())
    prose = "\n\n".join(filter(None, [description, listed])).replace("``", "`")
    return f"## {name}\n\n`{call}`\n\n{prose}\n\n```python\n{example}\n```\n"


def page() -> str:
    return "\n".join([INTRODUCTION, *(section(*each) for each in public_names())])


if __name__ == "__main__":
    PAGE.write_text(page())
