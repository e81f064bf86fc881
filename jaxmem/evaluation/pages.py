"""Self-contained HTML pages, in which users' text is escaped."""

import base64
import io
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def as_image(figure: "Figure") -> str:
    """The source of an `img`, which can run no script."""
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render_page(package: str, **values: Any) -> str:
    """Fills that package's `report.html`."""

    def number(value: Any, digits: int = 1, sign: str = "") -> str:
        return f"{value:{sign},.{digits}f}" if isinstance(value, int | float) else "–"

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    page = files(package).joinpath("report.html").read_text("utf-8")
    return environment.from_string(page).render(values)
