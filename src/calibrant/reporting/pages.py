"""HTML pages that work offline, as single files."""

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ..bundle import Bundle
from ..bundle.summary import describe_promises
from ..config.params import Params
from ..evaluation.findings import share
from ..evaluation.records import EvaluationRecord, ProbabilityFigures, current
from ..lifecycle.records import RunRecord, VersionStatus
from ..system.software import software
from . import words

_CHECKS_SHOWN = 200


def shown_settings(params: Params) -> dict[str, Any]:
    """The settings that shaped a bundle, as its report lists them."""
    settings = params.model_dump(exclude={"compute", "monitor", "recalibrate", "registry"})
    for section in ("data", "model"):
        settings[section] = getattr(params, section).model_dump(exclude_defaults=True)
    return settings


def calibration_page(
    subject: str,
    evaluation: EvaluationRecord,
    plots: Mapping[str, bytes],
    settings: Mapping[str, Any],
    status: VersionStatus | None = None,
    held_out: bool = True,
) -> str:
    """The report on one bundle. `held_out` says that it surely did not learn from these rows."""
    facts: dict[str, Any] = {
        "subject": subject,
        "status": status,
        "settings": settings,
        "held_out": held_out,
    }
    facts["today"] = f"{datetime.now(UTC):%Y-%m-%d}"
    return _render("report.html", plots, software=software(), **facts, **current(evaluation))


def untested_page(
    bundle: Bundle, figures: ProbabilityFigures | None, plots: Mapping[str, bytes]
) -> str:
    """The report on a bundle that carries no test figures, from its reference rows."""
    promises = list(describe_promises(bundle))
    return _render("untested.html", plots, bundle=bundle, figures=figures, promises=promises)


def monitor_page(name: str, checks: Sequence[RunRecord]) -> str:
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
        share=share,
        target=lambda share: f"{100 * share:g}%",
        figure="{:.4f}".format,
        signed="{:+.4f}".format,
        count="{:,}".format,
        setting=lambda value: json.dumps(value, ensure_ascii=False),
    )
    images = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    return environment.get_template(template).render(images=images, words=words, **values)
