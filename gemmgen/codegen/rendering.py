"""Templates to OpenCL C."""

import re
from collections.abc import Hashable, Iterable
from functools import cache, lru_cache

import jinja2

from gemmgen.codegen.schedule import Argument
from gemmgen.packaged import TEMPLATES


def render(template: str, arguments: Iterable[Argument], **context: Hashable) -> str:
    """A kernel's source. `context` holds no sizes, so a new size means no new source."""
    return _render(template, tuple(argument.declaration for argument in arguments), **context)


def render_file(template: str, **context: object) -> str:
    return environment().get_template(template).render(context)


@lru_cache(maxsize=512)
def _render(template: str, parameters: tuple[str, ...], **context: Hashable) -> str:
    source = render_file(f"{template}.cl.j2", parameters=parameters, **context)
    source = re.sub(r" +\n", "\n", source)
    return re.sub(r"\n{3,}", "\n\n", source).strip() + "\n"


@cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        autoescape=jinja2.select_autoescape(["html.j2"]),
    )
