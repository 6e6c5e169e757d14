"""HTML pages that work offline, as single files."""

import base64
import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from ...core.durations import as_date
from ...engine.config.params import Params
from ...engine.evaluate.findings import VERDICT_ERROR_RATE, share
from ...engine.loop.records import ProjectStatus, VersionStatus
from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import EvaluationRecord, ProbabilityFigures, current, is_by_default
from ...model.promises import significance
from ..system.packages import software
from . import status as status_text
from . import terms, text
from .answers import answers, registry_step
from .bundles import describe_online_results, describe_promises

_ERROR_RATES = {"verdict": VERDICT_ERROR_RATE, "promise": significance.REPORT}

if TYPE_CHECKING:
    from .trends import Timeline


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
    """The report on one bundle. `held_out` means that it was not fitted on these rows."""
    facts: dict[str, Any] = {
        "subject": subject,
        "status": status,
        "settings": settings,
        "held_out": held_out,
    }
    facts["today"] = f"{datetime.now(UTC):%Y-%m-%d}"
    evaluation = current(evaluation)
    facts |= {"answers": answers(evaluation, settings, status), "software": software()}
    facts |= {"overall": [t for t in evaluation["promises"] if not t["per"]], "terms": terms}
    facts |= {"by_default": partial(is_by_default, evaluation), "error_rates": _ERROR_RATES}
    return render("report.html", plots, **facts, **evaluation)


def untested_page(
    bundle: Bundle, figures: ProbabilityFigures | None, plots: Mapping[str, bytes]
) -> str:
    """The report on a bundle that carries no test figures, from its reference rows."""
    promises = list(describe_promises(bundle))
    facts = {"promises": promises, "meanings": terms.explained([bundle.method])}
    return render("untested.html", plots, bundle=bundle, figures=figures, **facts)


def derived_page(title: str, bundle: Bundle, reasons: Sequence[str], parent: int, fit: int) -> str:
    """The report on a version that was made from its `parent`, and goes back to a `fit`."""
    lines = {
        "promises": describe_promises(bundle),
        "results": list(describe_online_results(bundle)),
    }
    return render("derived.html", {}, title=title, reasons=reasons, parent=parent, fit=fit, **lines)


def monitor_page(name: str, situation: ProjectStatus, timelines: Mapping[str, "Timeline"]) -> str:
    """A project's status, with each live base model's trends."""
    from .charts import chart_of

    facts = {"now": as_date(time.time()), "mark": digest_of(situation), "chart_of": chart_of}
    return render("monitor.html", {}, name=name, timelines=timelines, **facts, **situation)


def digest_of(situation: ProjectStatus) -> str:
    """A hash that the monitor page embeds, so that an outdated page can be detected."""
    return hashlib.sha256(json.dumps(situation).encode()).hexdigest()


def with_status(report: str, status_of: Callable[[int], VersionStatus | None]) -> str:
    """Update the registry status, and a next step that rests on it, in a rendered report."""
    line = re.search(r"<dt>Registry</dt><dd>((?:<bdi>)?Version (\d+) .*?)</dd>", report)
    if not (line and (status := status_of(int(line[2])))):
        return report
    told = str(_prose(status_text.describe_status(status)))
    report = report[: line.start(1)] + told + report[line.end(1) :]
    return re.sub(
        r"(?s)<section [^<>]* data-follows-registry>.*?</section>",
        lambda _: render("answer.html", {}, answer=registry_step(status)),
        report,
    )


def render(template: str, plots: Mapping[str, bytes], **values: Any) -> str:
    """Fill in a template. Every value is escaped."""
    images = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    return _templates().get_template(template).render(images=images, words=text, **values)


def _prose(message: str) -> Markup:
    """A message as HTML, with what it has in backticks as code.

    >>> print(_prose("Set `per` if a < b."))
    <bdi>Set <code>per</code> if a &lt; b.</bdi>
    """
    with_code = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message)))
    return Markup(f"<bdi>{with_code}</bdi>")


@cache
def _templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["status_text"] = status_text
    environment.filters.update(
        percent="{:.1%}".format,
        share=share,
        prose=_prose,
        target=lambda share: f"{100 * share:g}%",
        figure="{:.4f}".format,
        signed="{:+.4f}".format,
        count="{:,}".format,
        setting=lambda value: json.dumps(value, ensure_ascii=False),
    )
    return environment
