"""Fills the template of a self-contained HTML page."""

from functools import cache
from pathlib import Path

import jinja2

from paddle_trainers.bench.reports.charts import PLOT_AREA

TEMPLATE_FOLDER = Path(__file__).parent


def render_page(template: Path, **context: object) -> str:
    """The template may include report.css and import the macros of parts.html.jinja. All text is escaped."""
    page = _environment(template.parent).get_template(template.name).render(area=PLOT_AREA, **context)
    # Half of a surrogate pair, which JSON and file names allow, has no UTF-8.
    return page.encode("utf-8", "replace").decode()


@cache
def _environment(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, TEMPLATE_FOLDER]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
