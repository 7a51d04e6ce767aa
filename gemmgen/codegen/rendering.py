"""Templates to OpenCL C.

A kernel's template imports nothing. It calls the macros of its own folder, shared/ and tensor/ as
`file.macro()`, and every macro sees the kernel's whole context. `{{ file }}` places the text that a
file has outside its macros, which is its C functions.
"""

import re
from collections.abc import Hashable, Iterable
from functools import cache, lru_cache
from typing import Any

import jinja2

from gemmgen.codegen.schedule import Argument
from gemmgen.packaged import TEMPLATES

_SUFFIX = ".cl.j2"
_LONE_EXPRESSION = re.compile(r"(?m)^( +)\{\{ ((?:(?!\}\}).)+) \}\}$")


def render(template: str, arguments: Iterable[Argument], **context: Hashable) -> str:
    """A kernel's source. `context` holds no sizes, so a new size means no new source."""
    return _render(template, tuple(argument.declaration for argument in arguments), **context)


def render_file(template: str, **context: object) -> str:
    return environment().get_template(template).render(context)


@lru_cache(maxsize=512)
def _render(template: str, parameters: tuple[str, ...], **context: Hashable) -> str:
    names: dict[str, object] = {"parameters": parameters, "plus": _plus, "listed": _listed}
    for folder in ("shared", "tensor", template.partition("/")[0]):
        for path in (TEMPLATES / folder).iterdir():
            names[path.name.removesuffix(_SUFFIX)] = _Macros(f"{folder}/{path.name}", names)
    names |= context
    source = environment().get_template(template + _SUFFIX).render(names)
    source = re.sub(r" +\n", "\n", source)
    return re.sub(r"\n{3,}", "\n\n", source).strip() + "\n"


def _plus(number: int) -> str:
    """C that adds `number` to what stands before it."""
    return f" {'+' if number > 0 else '-'} {abs(number)}" if number else ""


def _listed(items: Iterable[str], indent: int) -> str:
    """`items` between commas, in lines that break only after a comma."""
    return ("\n" + " " * indent).join(re.findall(r"(.{1,90}(?:,|$)) ?", ", ".join(items)))


class _Macros:
    """One file's macros. The file is loaded on first use, since most kernels need only a few."""

    def __init__(self, file: str, context: dict[str, object]) -> None:
        self._module = cache(lambda: environment().get_template(file).make_module(context))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module(), name)

    def __str__(self) -> str:
        return str(self._module()).strip()


class _Loader(jinja2.FileSystemLoader):
    """In a kernel, an expression alone on a line indents all its lines as far as its first."""

    def get_source(self, environment: jinja2.Environment, template: str) -> Any:
        text, *rest = super().get_source(environment, template)
        if template.endswith(_SUFFIX):
            text = _LONE_EXPRESSION.sub(r"\1{{ (\2) | trim | indent('\1') }}", text)
        return text, *rest


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=_Loader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        autoescape=jinja2.select_autoescape(["html.j2"]),
    )
