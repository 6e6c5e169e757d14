"""HTML pages that work offline, as single files."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import words

Data = Mapping[str, Any]

_CHECKS_SHOWN = 200


def calibration_page(
    evaluation: Data,
    plots: Mapping[str, bytes],
    standing: Data | None,
    settings: Data,
    software: Data,
) -> str:
    """The report on one bundle."""
    return _render(
        "report.html", plots, standing=standing, settings=settings, software=software, **evaluation
    )


def monitor_page(name: str, checks: Sequence[Data]) -> str:
    """The monitor's checks over time."""
    from .timelines import signal_plots

    shown = checks[-_CHECKS_SHOWN:]
    first = len(checks) - len(shown) + 1
    return _render("monitor.html", signal_plots(shown, first), name=name, checks=shown, first=first)


def _render(template: str, plots: Mapping[str, bytes], **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent="{:.1%}".format,
        target=lambda share: f"{100 * share:g}%",
        figure="{:.4f}".format,
        signed="{:+.4f}".format,
        count="{:,}".format,
        setting=lambda value: json.dumps(value, ensure_ascii=False),
    )
    images = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    return environment.get_template(template).render(images=images, words=words, **values)
