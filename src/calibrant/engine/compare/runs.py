"""Fitting each calibrator and set predictor on each seed's fit rows, and scoring its test rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...core.errors import InputError, UnsuitableError, captured_warnings
from ...core.numerics import at_own_labels, carries_energy, softmax
from ...core.rows import Rows
from ...core.statistics.calibration import equal_mass_bins, mean_class_gap
from ...core.statistics.sampling import Sampling
from ...model.calibrators.auto import Auto
from ...model.calibrators.sample import Sample
from ...model.conformal.predictor import SetPredictor, tuning_rows
from ..evaluate.figures import probability_figures, set_figures
from ..evaluate.outcomes import Scored, score, score_raw
from ..fit.splitting import spaced_ranks
from .plan import Method, Plan, Score
from .splits import Dataset

_TUNING_SEED = 0x7E57  # makes the tuning rows independent of the split


@dataclass(frozen=True)
class Measured:
    """The figures of one calibrator, or of one set predictor at one α, on one split."""

    figures: dict[str, float] = field(default_factory=dict)
    worst_class: str | None = None
    notes: tuple[str, ...] = ()
    skipped: str | None = None


@dataclass(frozen=True)
class Run:
    """One fit. It is measured at each α, or for a calibrator under the key None."""

    dataset: str
    title: str
    fit_rows: int
    test_rows: int
    measured: dict[float | None, Measured]


def count_runs(datasets: Sequence[Dataset], plan: Plan) -> int:
    """How many runs `run_all` yields."""
    return len(datasets) * plan.seeds * (len(plan.methods) + len(plan.scores))


def run_all(datasets: Sequence[Dataset], plan: Plan) -> Iterator[Run]:
    """Yield each run as it ends. Within a seed, all methods and scores get the same rows."""
    for dataset in datasets:  # so that the last one's error does not wait for the others' fits
        dataset.split(0, plan.fit_rows)
    for dataset in datasets:
        for seed in range(plan.seeds):
            fit, test = dataset.split(seed, plan.fit_rows)
            run = partial(Run, dataset.name, fit_rows=len(fit), test_rows=len(test))
            for method in plan.methods:
                work = partial(_calibrate, method, fit, test, seed, plan.bins)
                yield run(method.title, measured=_attempt(work, [None], dataset.name))
            for one in plan.scores:
                work = partial(_conformalize, one, fit, test, seed, plan.alphas)
                yield run(one.title, measured=_attempt(work, plan.alphas, dataset.name))


def _attempt(
    work: Callable[[], list[Measured]], alphas: Sequence[float | None], source: str
) -> dict[float | None, Measured]:
    """The results with their warnings as notes, or the reason why the rows do not suit."""
    try:
        with captured_warnings() as raised:
            results = work()
    except UnsuitableError as error:
        return dict.fromkeys(alphas, Measured(skipped=str(error)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    noted = (replace(one, notes=(*one.notes, *raised)) for one in results)
    return dict(zip(alphas, noted, strict=True))


def _calibrate(method: Method, fit: Rows, test: Rows, seed: int, bins: int) -> list[Measured]:
    fit, kind = _of_own_classes(fit), fit.schema.feature_kind
    sample = Sample.of(fit.logits, fit.labels, fit.features, fit.counts, fit.groups).merged()
    calibrator = method.make(seed, kind)
    if isinstance(calibrator, Auto):  # its own `learn` takes every feature for a plain value
        trials = (calibrator.try_method(*c, sample) for c in calibrator.candidates(kind).items())
        calibrator.choose(trials, sample)
    else:
        calibrator.fit_sample(sample)
    logits = calibrator.predict_logits(test.logits, test.features)
    scored = score(logits, probabilities := softmax(logits), test)
    usual = probability_figures(scored, bins)
    adaptive = equal_mass_bins(scored.confidence, scored.correct, scored.weight, bins)
    figures = {
        "accuracy": usual["accuracy"],
        "nll": usual["nll"],
        "brier": usual["brier"],
        "ece": usual["ece"],
        "adaptive_ece": adaptive.mean_gap(),
    }
    if test.schema.scores != "confidence":
        figures["classwise_ece"] = mean_class_gap(probabilities, test.labels, scored.weight, bins)
    return [Measured(figures)]


def _conformalize(
    one: Score, fit: Rows, test: Rows, seed: int, alphas: list[float]
) -> list[Measured]:
    predictor = one.make(seed, alphas)
    if fit.schema.scores == "confidence":
        raise UnsuitableError("Sets need a score for each class, and these are confidences.")
    if predictor.energy and not (carries_energy(fit.logits) and carries_energy(test.logits)):
        raise UnsuitableError(
            "These scores carry no energy, as is so for probabilities, log-probabilities and "
            "binary margins."
        )
    tuning = held = fit
    if predictor.tunes:
        share = tuning_rows(len(fit), min(alphas)) / len(fit)
        tunes = spaced_ranks(fit, seed + _TUNING_SEED) < share  # a group stays on one side
        tuning, held = fit[tunes], fit[~tunes]
        if not len(tuning):
            raise UnsuitableError(
                f"{len(fit):,} fit rows leave none to tune on at alpha = {min(alphas):g}. Give "
                "more rows or groups, raise alpha, or add the option tune=false."
            )
    tuning, missed = _of_own_classes(tuning), held.labels >= len(held.schema.classes)
    predictor.prepare(tuning.logits, tuning.labels).conformalize(
        held.logits, held.labels * ~missed, sampling=Sampling.of(_as_sampled(held)), missed=missed
    )
    scored = score_raw(_as_sampled(test))
    return [_measure_sets(predictor, alpha, test, scored) for alpha in alphas]


def _measure_sets(predictor: SetPredictor, alpha: float, test: Rows, scored: Scored) -> Measured:
    sets = predictor.predict_set(test.logits, alpha)
    covered = at_own_labels(sets, test.labels, False)
    usual = set_figures(sets.sum(axis=1), covered, scored, alpha)
    present, classes = np.unique(test.labels, return_inverse=True)
    by_class = np.bincount(classes, scored.weight * covered) / np.bincount(classes, scored.weight)
    figures = {
        "mean_size": usual["mean_size"],
        "coverage": usual["coverage"],
        "class_coverage_gap": usual["class_coverage_gap"],
        "size_stratified_gap": usual["size_stratified_gap"],
        "worst_class_coverage": float(by_class.min()),
    }
    asked = "energy" if predictor.energy else "entropy" * predictor.entropy
    is_dropped = asked and predictor.recipe(alpha).reweighting == "none"
    notes = (f"Tuning chose to do without {asked}.",) if is_dropped else ()
    return Measured(figures, test.schema.label_names[present[by_class.argmin()]], notes)


def _of_own_classes(rows: Rows) -> Rows:
    if not len(own := rows.of_own_classes()):
        raise UnsuitableError("Every row to learn from is of a class that the model lacks.")
    return own


def _as_sampled(rows: Rows) -> Rows:
    """A bundle's thresholds ignore counts. Here every figure is about the weighted rows."""
    return replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
