"""Fills the HTML templates. Every value is escaped on its way in, so users' and models' text stays text."""

import base64
import hashlib
from typing import Any

import jinja2

from buffer.text import printable
from trainer.report import charts


def fill(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.globals["size"] = charts
    templates.filters["number"] = "{:.4g}".format
    templates.filters["sha256"] = lambda text: base64.b64encode(
        hashlib.sha256(text.encode()).digest()
    ).decode()
    return templates.get_template(template).render(values)
