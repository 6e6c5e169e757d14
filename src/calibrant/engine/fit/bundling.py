"""From a calibrator to a bundle, by certifying each promise on rows that it has not seen."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import ConfigError, captured_warnings, warn
from ...core.inputs.features import merged_values
from ...core.names import group_key
from ...core.numerics import Array, class_log_odds
from ...core.rows import Rows, concatenate
from ...core.statistics.sampling import Sampling
from ...model.audit_sample import AuditShare
from ...model.baseline import Baseline, Regime
from ...model.bundle.bundle import Bundle, has_default_limit, is_incidental
from ...model.bundle.common_scores import common_scores
from ...model.bundle.multilabel import MultilabelBundle
from ...model.bundle.saving import MANIFEST, load
from ...model.calibrators.base import Calibrator
from ...model.calibrators.boosted import Subgroups
from ...model.calibrators.sample import Sample
from ...model.clustering import Clustering
from ...model.promises import PROMISES
from ...model.promises.base import PER_CLUSTER, Promise, percent
from ...model.promises.evidence import Evidence, Labelled
from ...model.promises.multilabel import MULTILABEL_PROMISES
from ..config.params import Params
from ..evaluate.outcomes import calibrate_rows, label_rates, observe
from .splitting import sample_rows
from .trials import Progress, fit_calibrator

REFERENCE_ROWS = 10_000
"""The most rows that a bundle keeps as the monitor's reference."""

_REFERENCE_CELLS = 4_000_000  # of multi-label rows, whose outcomes take several arrays each
_BASELINE_ROWS = 5000  # the most in each of its two parts
_RARE_CLASS_SHARE = 0.3
_MAX_SHARE_AT_ZERO = 0.05
_ZERO_LOG_ODDS = -13  # a probability of about one in half a million
_MIN_EFFECTIVE_SHARE = 0.1  # the effective sample size, over the number of groups


def fit_bundle(fit: Rows, held: Rows, params: Params, progress: Progress = iter) -> Bundle:
    """Run every fitting stage in one process."""
    calibrator = fit_calibrator(fit, params, progress)
    return conformalize(calibrator, fit_clusters(fit, params), fit, held, params)


def fit_clusters(rows: Rows, params: Params) -> Clustering | None:
    """Cluster the rows' features, if they have any.

    Args:
        rows: The fit rows, from `read_sample`.
        params: The settings. It reads `cluster` and `seed`.

    Returns:
        The clustering, which `calibrant.save` can store, or None.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels, features=logits)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> clustering = pipeline.fit_clusters(pipeline.read_sample(path, params), params)
        >>> clustering.predict(logits[:5]).shape
        (5,)
    """
    if rows.features is None:
        return None
    kind, asked = rows.schema.feature_kind, params.cluster.model_dump()
    clustering = Clustering(
        categorical=kind == "leaves", columns=kind == "columns", seed=params.seed, **asked
    )
    return clustering.fit(rows.features, rows.counts)


def load_clusters(folder: Path) -> Clustering | None:
    """The clustering that was saved in a folder, if one was.

    Args:
        folder: Where the result of `fit_clusters` would have been saved.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> pipeline.load_clusters(Path("build/clusters")) is None  # nothing was saved there
        True
    """
    return load(folder) if (folder / MANIFEST).exists() else None


def conformalize(
    calibrator: Calibrator, clustering: Clustering | None, fit: Rows, held: Rows, params: Params
) -> Bundle:
    """Tune the rules on the fit rows, set their thresholds on the held-out rows, and bundle it.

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
    rate = params.decisions.audit_rate
    if fit.schema.is_multilabel:
        return _conformalize_labels(calibrator, clustering, fit, held, params)
    bundle = Bundle.of_rules(
        new_rules(params),
        schema=fit.schema,
        calibrator=calibrator,
        clustering=clustering,
        class_prior=_class_prior(fit.of_own_classes()),
        common_scores=common_scores(fit.logits),
        subgroups=_subgroups(fit.of_own_classes()),
        audit_share=rate and AuditShare(audit_rate=rate, seed=params.seed),
    )
    if bundle.per == PER_CLUSTER and clustering is None:
        raise ConfigError("conformal.per is cluster, but the rows have no features to cluster.")
    with captured_warnings() as messages:
        _certify(bundle, fit, held, params)
        _warn_about_sample(fit, held)
        _warn_if_accepting_needs_more_reviews(bundle)
        baseline = _baseline(bundle, fit, held, params)
    return _finished(replace(bundle, baseline=baseline), messages, held, params)


def _conformalize_labels(
    calibrator: Calibrator, clustering: Clustering | None, fit: Rows, held: Rows, params: Params
) -> Bundle:
    rate, (positives, negatives) = params.decisions.audit_rate, (fit.truth == v for v in (1, 0))
    bundle = MultilabelBundle.of_rules(
        new_rules(params, MULTILABEL_PROMISES),
        schema=fit.schema,
        calibrator=calibrator,
        clustering=clustering,
        class_prior=(positives.sum(axis=0) + 0.5) / ((positives | negatives).sum(axis=0) + 1),
        audit_share=rate and AuditShare(audit_rate=rate, seed=params.seed),
    )
    with captured_warnings() as messages:
        bundle.label_sets.conformalize(
            calibrator.transform(held.logits, None), held.truth, Sampling.of(held)
        )
        bundle.thresholds.certify(concatenate([fit, held]))
        _warn_about_sample(fit, held)
    rates = np.array(label_rates(bundle, held))
    some = sample_rows([held], _REFERENCE_CELLS // len(bundle.classes), params.seed)
    return _finished(replace(bundle, label_rates=rates), messages, some, params)


def _finished(bundle: Bundle, messages: list[str], held: Rows, params: Params) -> Bundle:
    for text in messages:
        warn(text)
    bias = filter(None, [bundle.schema.label_bias])
    notes = (*bias, *getattr(bundle.calibrator, "cautions_", ()), *messages)
    sample = sample_rows([held], REFERENCE_ROWS, params.seed)
    return with_reference(replace(bundle, notes=notes), sample)


def new_rules(params: Params, kinds: Sequence[type[Promise]] = ()) -> dict[str, Any]:
    """The unfitted rule behind each promise that the settings ask for, by its name."""
    rules = {
        kind.rule_name: kind.new_rule(
            getattr(params, kind.section).model_dump() | {"seed": params.seed}
        )
        for kind in kinds or PROMISES
    }
    return {name: rule for name, rule in rules.items() if rule is not None}


def with_reference(bundle: Bundle, rows: Rows) -> Bundle:
    """Store the bundle's outcomes and expected rates on these rows, as the monitor's baseline."""
    calibrated, weights = calibrate_rows(bundle, rows), Sampling.of(rows).weigh(np.ones(len(rows)))
    rates = {
        promise.title: rate
        for promise, decided in bundle.decisions(calibrated)
        if (rate := promise.expected_rate(decided, calibrated, weights))
    }
    reference = observe(bundle, rows, calibrated, with_drift=True).by_segment(rows).as_reference()
    return replace(bundle, reference=reference, expected_rates=rates)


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
        with captured_warnings() if is_incidental(bundle, kind) else nullcontext():
            kind.certify(rule, evidence)


def _baseline(bundle: Bundle, fit: Rows, held: Rows, params: Params) -> Baseline:
    if params.decisions.guard and len(bundle.classes) == 2 and bundle.clustering is None:
        warn(
            "With two classes and no features, the guard has little to go on, and misses most "
            "drift. Give the model's features too."
        )
    parts = [sample_rows([rows], _BASELINE_ROWS, params.seed) for rows in (fit, held)]
    calibrated = [calibrate_rows(bundle, rows) for rows in parts]
    views = (bundle.views(one, rows.features) for one, rows in zip(calibrated, parts, strict=True))
    samplings = Sampling.of(parts[0]), Sampling.of(parts[1])
    regime = Regime.of(next(views), next(views), samplings)
    baseline = Baseline(guard=params.decisions.guard)
    return baseline.fit(regime, calibrated[1].probabilities, parts[1].labels, samplings[1])


def _clear_positive(bundle: Bundle) -> int | None:
    """The positive class, if it is named or rare.

    A guess between two common classes could flip at a refit, and swap the costs.
    """
    is_clear = (
        bundle.schema.named_positive is not None or bundle.class_prior.min() < _RARE_CLASS_SHARE
    )
    return bundle.schema.positive(bundle.class_prior) if is_clear else None


def _class_prior(rows: Rows) -> Array:
    counts = np.bincount(rows.labels, rows.counts, len(rows.schema.classes)) + 0.5
    return counts / counts.sum()


def _subgroups(rows: Rows) -> Subgroups | None:
    """Learn the subgroups to report on. Only named features can describe one."""
    if (
        rows.features is None
        or not rows.schema.feature_names
        or rows.schema.feature_kind == "leaves"
    ):
        return None
    with captured_warnings():  # the calibrator's fit has already raised them
        sample = Sample.of(rows.logits, rows.labels, rows.features, rows.counts).merged()
    return Subgroups().learn(sample)


def _warn_about_sample(fit: Rows, held: Rows) -> None:
    """Warn about weights, groups or rounding that weaken the guarantees."""
    for text in (*_undeclared_weights(held), *_dominant_groups(fit, held), *_rounded_scores(fit)):
        warn(text)
    for name, values in fit.segments.items():
        for text in merged_values(np.unique(values).tolist(), group_key, f"the segment {name!r}"):
            warn(text)


def _warn_if_accepting_needs_more_reviews(bundle: Bundle) -> None:
    rule, capacity = bundle.escalation, bundle.review_capacity
    if capacity and not has_default_limit(bundle) and 1 - rule.accepted_share_ > capacity:
        warn(
            f"To hold errors to {percent(rule.max_error)}, {1 - rule.accepted_share_:.1%} of rows "
            f"would need a review, and the capacity is {percent(capacity)}. So `action` also "
            "automates rows that `accept` does not, and the limit holds only for `accept`."
        )


def _undeclared_weights(rows: Rows) -> Iterator[str]:
    if rows.weights is not None and np.ptp(rows.weights) and rows.schema.weight_kind == "counts":
        yield (
            "The weights are taken as counts, so the promises count each row once. If the weights "
            "say how the rows were sampled, set `weight_kind` (--weight-kind) to sampling: the "
            "promises are then about the population."
        )


def _dominant_groups(fit: Rows, held: Rows) -> Iterator[str]:
    if fit.groups is None or held.groups is None:
        return
    names, sizes = np.unique(np.concatenate([fit.groups, held.groups]), return_counts=True)
    effective_size = Sampling.join([Sampling.of(fit), Sampling.of(held)]).size(sizes.sum())
    if effective_size < _MIN_EFFECTIVE_SHARE * len(names):
        yield (
            f"A few groups outweigh the rest, so {len(names):,} groups have an effective sample "
            f"size of only {effective_size:.0f}, and the promises are weak. The largest is "
            f"{str(names[sizes.argmax()])!r}, with {sizes.max():,} rows. If that name is a "
            "placeholder for no group, give each of its rows its own."
        )


def _rounded_scores(rows: Rows) -> Iterator[str]:
    for place, name in enumerate(rows.schema.classes if rows.schema.is_binary else ()):
        odds = class_log_odds(rows.logits, place)
        at_zero = odds <= min(odds.min(), _ZERO_LOG_ODDS)
        if at_zero.mean() > _MAX_SHARE_AT_ZERO and (
            events := (rows.labels[at_zero] == place).sum()
        ):
            yield (
                f"{at_zero.mean():.0%} of rows give {name!r} a probability of 0, yet {events:,} of "
                "those are of that class. Such rows cannot be ranked, so they all get one "
                "probability. If the scores were rounded, export them unrounded."
            )
