"""From a calibrator to a bundle, by certifying each promise on rows that it has not seen."""

from dataclasses import replace

import numpy as np

from ..bundle import Bundle
from ..bundle.ties import common_scores
from ..calibrators import Calibrator, Sample
from ..calibrators.subgroups import Subgroups
from ..clustering import Clustering
from ..config.params import Params
from ..core.errors import ConfigError, caution, collected_cautions
from ..core.numerics import Array
from ..core.rows import Rows
from ..decisions.audit_share import AuditShare
from ..evaluation.outcomes import calibrate_rows, observe
from ..metrics.sampling import Sampling
from ..promises import PROMISES, Evidence
from ..promises.base import PER_CLUSTER
from ..promises.evidence import Labelled
from .clusters import fit_clusters
from .doubts import warn_of_weak_evidence
from .splitting import sample_rows
from .trials import fit_calibrator

REFERENCE_ROWS = 10_000

_RARE = 0.3


def conformalize(
    calibrator: Calibrator, clustering: Clustering | None, fit: Rows, held: Rows, params: Params
) -> Bundle:
    """Tune and plan on the fit rows, set every threshold on the held ones, and bundle it all.

    Args:
        calibrator: A calibrator that was fitted on the fit rows.
        clustering: What `fit_clusters` returned, which may be None.
        fit: The fit rows, from `read_sample`.
        held: The conformal rows, which the calibrator has not seen.
        params: The settings. It reads `conformal`, `decisions` and `seed`.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, make_calibrator, pipeline
        >>> logits, labels = example_scores(4000)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> [rows] = pipeline.stream_rows(path)
        >>> fit, held = rows[:2000], rows[2000:]
        >>> calibrator = make_calibrator("temperature").fit(fit.logits, fit.labels)
        >>> print(pipeline.conformalize(calibrator, None, fit, held, params).promises[0])
        Sets hold the true label in at least 90% of rows.
    """
    rules = {kind.rule_name: kind.new_rule(params) for kind in PROMISES}
    rate = params.decisions.audit_rate
    bundle = Bundle.of_rules(
        {name: rule for name, rule in rules.items() if rule is not None},
        schema=fit.schema,
        calibrator=calibrator,
        clustering=clustering,
        class_prior=_class_prior(fit),
        common_scores=common_scores(fit.logits),
        subgroups=_subgroups(fit),
        audit_share=rate and AuditShare(audit_rate=rate, seed=params.seed),
    )
    if bundle.per == PER_CLUSTER and clustering is None:
        raise ConfigError("conformal.per is cluster, but the rows have no features to cluster.")
    with collected_cautions() as cautions:
        _certify(bundle, fit, held, params)
        warn_of_weak_evidence(fit, held)
    for text in cautions:
        caution(text)
    notes = (*getattr(calibrator, "cautions_", ()), *cautions)
    sample = sample_rows([held], REFERENCE_ROWS, params.seed)
    return with_reference(replace(bundle, notes=notes), sample)


def with_reference(bundle: Bundle, rows: Rows) -> Bundle:
    """Note how the bundle does on some rows, and what it expects of them, for the loop."""
    calibrated, weights = calibrate_rows(bundle, rows), Sampling.of(rows).weigh(np.ones(len(rows)))
    rates = {
        promise.title: rate
        for promise, decided in bundle.decisions(calibrated)
        if (rate := promise.expected_rate(decided, calibrated, weights))
    }
    reference = observe(bundle, rows, calibrated).by_segment(rows).as_reference()
    return replace(bundle, reference=reference, expected_rates=rates)


def fit_bundle(fit: Rows, held: Rows, params: Params, progress: bool = False) -> Bundle:
    """Every fitting stage, in one process."""
    calibrator = fit_calibrator(fit, params, progress)
    return conformalize(calibrator, fit_clusters(fit, params), fit, held, params)


def _class_prior(rows: Rows) -> Array:
    counts = np.bincount(rows.labels, rows.counts, len(rows.schema.classes)) + 0.5
    return counts / counts.sum()


def _subgroups(rows: Rows) -> Subgroups | None:
    """Only features with names can describe a group."""
    if (
        rows.features is None
        or not rows.schema.feature_names
        or rows.schema.feature_kind == "leaves"
    ):
        return None
    with collected_cautions():  # the calibrator's fit has given them
        sample = Sample.of(rows.logits, rows.labels, rows.features, rows.counts).merged()
    return Subgroups().learn(sample)


def _clear_positive(bundle: Bundle) -> int | None:
    """A guess between two common classes could go the other way at a refit, and swap the costs."""
    is_clear = bundle.schema.named_positive is not None or bundle.class_prior.min() < _RARE
    return bundle.schema.positive(bundle.class_prior) if is_clear else None


def _certify(bundle: Bundle, fit: Rows, held: Rows, params: Params) -> None:
    evidence = Evidence(
        Labelled(calibrate_rows(bundle, fit), fit.labels, Sampling.of(fit)),
        Labelled(calibrate_rows(bundle, held), held.labels, Sampling.of(held)),
        labels_in_all=(len(fit) + len(held)) / (params.split.fit + params.split.conformal),
        positive=_clear_positive(bundle),
        class_shares=bundle.class_prior,
        uses_features=bundle.calibrator.needs_features or bundle.correction is not None,
    )
    for kind, rule in bundle.rules.items():
        kind.certify(rule, evidence)
