"""From rows to a bundle, as the settings ask. The stages and `calibrant fit` share these steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..bundle.bundle import BY_CLUSTER, Bundle, predicted_labels
from ..calibrators import Calibrator
from ..clustering import Clustering
from ..config.params import Params
from ..conformal import make_conformal
from ..decisions import Escalation, Novelty
from ..core.errors import ConfigError, caution, collected_cautions
from ..core.numerics import Array, at_labels, softmax
from ..evaluation.outcomes import observe
from ..bundle.saving import MANIFEST, load
from ..system.progress import with_progress
from ..core.rows import Rows
from .splitting import PARTS, Splitter, check_parts, sample_rows
from ..io.stored_rows import stream_rows, writing_rows
from .trials import choose, run_trial

REFERENCE_ROWS = 10_000


def split_rows(
    read: Callable[[], Iterable[Rows]], params: Params, source: object
) -> Iterator[dict[str, Rows]]:
    """Each batch's labelled rows, by part. A split by time calls `read` twice."""
    splitter = Splitter(params.split.fit, params.split.conformal, params.seed)
    if params.split.by == "time":
        splitter = splitter.by_time(read())
    counts = dict.fromkeys(PARTS, 0)
    for batch in read():
        parts = splitter.split(batch)
        counts = {name: counts[name] + len(rows) for name, rows in parts.items()}
        yield parts
    check_parts(counts, source)


def write_parts(batches: Iterable[dict[str, Rows]], folder: Path) -> dict[str, int]:
    """Stream each part into its own file in a folder, and count its rows."""
    with ExitStack() as stack:
        writers = {n: stack.enter_context(writing_rows(folder / f"{n}.parquet")) for n in PARTS}
        for parts in batches:
            for name, rows in parts.items():
                writers[name].add(rows)
    return {name: writer.count for name, writer in writers.items()}


def read_sample(path: Path, params: Params) -> Rows:
    """The rows of one part, or a seeded sample of them if there are more than a fit needs."""
    return sample_rows(stream_rows(path), params.fit.max_rows, params.seed)


def fit_clusters(rows: Rows, params: Params) -> Clustering | None:
    """Cluster the rows' features, if they have any."""
    if rows.features is None:
        return None
    categorical = rows.schema.feature_kind == "leaves"
    clustering = Clustering(
        categorical=categorical, seed=params.seed, **params.cluster.model_dump()
    )
    return clustering.fit(rows.features, rows.weights)


def load_clusters(folder: Path) -> Clustering | None:
    """The clustering that was saved in a folder, if one was."""
    return load(folder) if (folder / MANIFEST).exists() else None


def conformalize(
    calibrator: Calibrator, clustering: Clustering | None, fit: Rows, held: Rows, params: Params
) -> Bundle:
    """Tune and plan on the fit rows, set every threshold on the held ones, and bundle it all."""
    options = params.conformal.model_dump()
    per = options.pop("per")
    if per == BY_CLUSTER and clustering is None:
        raise ConfigError("conformal.per is cluster, but the rows have no features to cluster.")
    by = per if per in (None, "class") else "group"
    bundle = Bundle(
        schema=fit.schema,
        calibrator=calibrator,
        sets=make_conformal(by=by, seed=params.seed, **options),
        escalation=Escalation(
            max_error=params.decisions.max_error, confidence=params.decisions.confidence
        ),
        novelty=Novelty(false_alarm_rate=params.decisions.false_alarm_rate),
        clustering=clustering,
        sets_per=per if by == "group" else None,
        class_prior=_class_prior(fit),
    )
    with collected_cautions() as cautions:
        _set_thresholds(bundle, fit, held)
    for text in cautions:
        caution(text)
    reference = observe(bundle, sample_rows([held], REFERENCE_ROWS, params.seed))
    notes = (*getattr(calibrator, "cautions_", ()), *cautions)
    return replace(bundle, reference=vars(reference), notes=notes)


def _class_prior(rows: Rows) -> Array:
    counts = np.bincount(rows.labels, rows.weights, len(rows.schema.classes)) + 0.5
    return counts / counts.sum()


def _set_thresholds(bundle: Bundle, fit: Rows, held: Rows) -> None:
    calibrated = bundle.calibrated_logits(fit.logits, fit.features)
    bundle.sets.prepare(calibrated, fit.labels, raw_logits=fit.logits)
    planning = _confidence_and_errors(calibrated, fit)

    calibrated = bundle.calibrated_logits(held.logits, held.features)
    groups = bundle.groups(held.features, held.segments.get(bundle.segment or ""))
    bundle.sets.conformalize(calibrated, held.labels, groups, raw_logits=held.logits)
    bundle.escalation.certify(planning, _confidence_and_errors(calibrated, held))
    bundle.novelty.fit(held.logits)
    if held.weights is not None and np.ptp(held.weights):
        caution(
            "The guarantees on coverage and on accepted errors count each row once. They do not "
            "hold for the population that the weights describe."
        )


def _confidence_and_errors(calibrated: Array, rows: Rows) -> tuple[Array, Array]:
    probabilities = softmax(calibrated)
    predicted = predicted_labels(probabilities, rows.schema)
    return at_labels(probabilities, predicted), predicted != rows.labels


def fit_bundle(fit: Rows, held: Rows, params: Params, progress: bool = False) -> Bundle:
    """Every fitting stage, in one process."""
    methods = params.fit.methods
    turns = with_progress(methods, "Fitting", len(methods), lambda _: 1) if progress else methods
    calibrator = choose((run_trial(method, fit, params) for method in turns), params)
    return conformalize(calibrator, fit_clusters(fit, params), fit, held, params)
