"""Python scripts that users run without calibwb. Every name enters them as a Python literal."""

import pprint
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("calibwb.backends"),
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: pprint.pformat(value, width=110, sort_dicts=False),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_script(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.py.jinja").render(values)
