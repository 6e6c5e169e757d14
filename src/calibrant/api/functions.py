"""`calibrant.fit`, `evaluate`, `monitor` and `load`, which import NumPy alone until called."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import numpy as np

from ..core.errors import ConfigError, InputError, listed, warn
from ..core.estimator import one_of
from ..core.inputs.model_versions import declared_model
from ..core.inputs.score_kinds import as_kind
from ..core.inputs.wording import Wording
from ..core.numerics import Array
from ..core.rows import MODEL_VERSION, MULTILABEL, FeatureKind, Rows
from ..engine.config.multilabel import refuse_for_multilabel
from ..engine.evaluate import summary
from ..engine.monitor.check import Check
from ..model.bundle import saving
from ..model.bundle.bundle import Bundle, load_bundle
from ..model.promises.base import PER_CLASS, PER_CLUSTER
from .arguments import Arguments, with_labels_only, with_weight_kind
from .results import Evaluation

REGISTERED = "models:/"

_OF_A_PROJECT = ("incoming", "retention", "overdue_after", "rows")


def example_scores(rows: int = 4000, classes: int = 3, seed: int = 0) -> tuple[Array, Array]:
    """Simulate an overconfident model, whose logits are calibrated once divided by 2.5.

    Args:
        rows: How many rows.
        classes: How many classes.
        seed: Another seed gives new rows from the same model.

    Returns:
        The logits, (rows, classes), and each row's label as a position.

    Example:
        >>> import calibrant
        >>> logits, labels = calibrant.example_scores(100)
        >>> logits.shape, sorted(set(labels.tolist()))
        ((100, 3), [0, 1, 2])
    """
    random = np.random.default_rng(seed)
    true = random.normal(0, 5, (rows, classes))
    return 2.5 * true, (true + random.gumbel(size=true.shape)).argmax(axis=1)


def fit(
    scores: Any,
    labels: Any,
    kind: str = "logits",
    classes: Sequence[Any] | Mapping[Any, Any] | None = None,
    features: Any = None,
    segments: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    *,
    task: str = "multiclass",
    weight_kind: str = "counts",
    positive: Any = None,
    ids: Any = None,
    times: Any = None,
    feature_kind: str = "values",
    model_version: str | None = None,
    other_classes: Sequence[Any] = (),
    answer_field: str | None = None,
    answer_pattern: str | None = None,
    extra: Any = None,
    fallback: Any = None,
    **settings: Any,
) -> Bundle:
    """Fit a bundle on a model's scores for labelled rows that it was not trained on.

    As in `calibrant fit`, half the rows choose and fit the calibrator, a quarter set the
    thresholds, and a quarter test the result. With few labels, all of them are used and the
    figures are cross-fitted. If `scores` is a table, any other argument with a value per row may
    be the name of its column, or a list of names for `features` and `segments`.

    Args:
        scores: Shape (n, K), or (n,) for one of two classes. In a DataFrame or a mapping, columns
            such as `logit_<class>`, `prob_<class>` or plain `<class>` name their classes. An
            ensemble's have the shape (n, members, K). A row may also name its scores, as a Hugging
            Face pipeline or an API's `top_logprobs` does, or be a list of sampled answers.
        labels: Each row's class, by name or by position. None or NaN leaves a row out. For
            `multilabel`, an (n, K) matrix of 0, 1 and NaN for unknown, or a list of names per row.
        kind: What the scores are: `logits`, `probabilities`, `logprobs` (NaN or -inf for a class
            outside the top k), `votes`, or `confidence` with labels that say whether the model was
            right. Columns that are named `prob_<class>` or `logprob_<class>` say so themselves.
        classes: The class of each column, as a list or a mapping such as `id2label` or `label2id`.
            It is needed for an array whose labels are names.
        features: Shape (n, D), or a table: what the model sees of each row, to find subgroups in.
            A table may have categories and missing values.
        segments: Values to report on and correct by, such as each row's country: one column, or a
            table of them.
        groups: Rows with the same value, such as a patient's, are not independent. They stay in one
            split and fold, and the promises count groups.
        sample_weight: Shape (n,).
        task: With `multilabel`, a row may have any number of labels, and each score is the logit
            or probability of one label. The bundle's `predict` gives a `MultilabelPrediction`.
        weight_kind: With `counts`, a weight of 2 is two rows. With `sampling`, the weights say how
            much of the population each row stands for, and the promises are about that population.
        positive: The positive one of two classes, which a single score stands for. The default is
            `1`, or else a single score's second class, or else the rarer.
        ids: A value for each row that decides its split. By default the row's contents decide.
        times: A date or number for each row, for `split={"by": "time"}`.
        feature_kind: `values`, `shap`, `leaves`, or a table's own `columns`, which may later have
            missing values. Categories or missing values imply `columns`.
        model_version: A name for the base model that made the scores, so that the bundle can refuse
            another's. The default is a table's own `model_version` column.
        other_classes: Real classes that the model has no score for. A row with such a label
            counts as an error, and as a miss of its set.
        answer_field: The field that holds the answer, where a language model replies in JSON.
        answer_pattern: A regular expression that finds the answer in a language model's text.
        extra: The columns that `costs` names, as in `{"amount": ...}`, if no table has them.
        fallback: A second model's answer for each row, for `max_total_error`. With a
            `confidence`, whether it was right.
        **settings: Keys of `params.yaml`, without their section: `alpha`, `per`, `max_error`,
            `costs`, `min_recall`, `methods`, `seed` and so on. `split` is given whole, as a dict.

    Returns:
        The bundle, which carries its figures on the test rows.

    Example:
        >>> import calibrant
        >>> logits, labels = calibrant.example_scores()
        >>> fitted = calibrant.fit(logits, labels, classes=["cat", "dog", "fox"], alpha=0.05)
        >>> fitted.predict([[0.0, 0.0, 9.0]]).label_names
        ['fox']
    """
    from ..engine.config.validation import FITTING, params_of
    from .one_step import fit_and_test

    one_of(*get_args(FeatureKind)).check("feature_kind", feature_kind)
    one_of("multiclass", MULTILABEL).check("task", task)
    if task == MULTILABEL:
        params_of(settings, FITTING, ("seed", "split"), {"task": task})  # which may refuse one
        if settings.get("correct_segments"):
            raise ConfigError("correct_segments cannot be set when task is multilabel.")
        for_classes = {"positive": positive, "fallback": fallback, "answer_field": answer_field}
        for_classes |= {"answer_pattern": answer_pattern, "other_classes": other_classes or None}
        refuse_for_multilabel({"data": (k for k, v in for_classes.items() if v is not None)})
    given = Arguments(
        scores,
        labels,
        features,
        segments,
        sample_weight,
        groups,
        ids,
        times,
        extra,
        fallback,
        other_classes=other_classes,
        is_multilabel=task == MULTILABEL,
    )
    given.feature_kind = cast(FeatureKind, feature_kind)
    given.wording = Wording({}, answer_field, answer_pattern)
    if settings.get("per") not in (None, PER_CLASS, PER_CLUSTER):
        given.segment_name = settings["per"]
    amounts = params_of({"costs": settings.get("costs")}, FITTING).data.cost_columns
    if (fallback is None) != (settings.get("max_total_error") is None):
        raise ConfigError("A cascade needs both fallback= and max_total_error=. Give the other.")
    rows = given.to_fit(
        None if kind == "logits" else as_kind(kind), classes, positive, amounts=amounts
    )
    if MODEL_VERSION in rows.segments:  # so that `predict` too takes that column for a segment
        rows.schema.reading.settings["segments"] = list(rows.segments)
    name = declared_model(model_version, scores, {*rows.segments, *rows.schema.feature_names})
    rows = with_labels_only(with_weight_kind(rows, weight_kind)).of_model(name)
    data = {"segments": list(rows.segments), "time": None if times is None else "times"}
    data |= {"task": task, "fallback": None if fallback is None else "fallback"}
    params = params_of(settings, FITTING, ("seed", "split"), data)
    if rows.features is None and (unused := sorted(params.cluster.model_fields_set)):
        warn(f"There are no features, so setting {listed(unused)} has no effect.")
    bundle = fit_and_test(rows, params, "The input")
    for finding in bundle.evaluation["findings"] if bundle.evaluation else ():
        if finding["severity"] == "harm":
            warn(finding["text"])
    return bundle


def evaluate(
    bundle: Bundle,
    scores: Any,
    labels: Any,
    *,
    kind: str | None = None,
    features: Any = None,
    segments: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    weight_kind: str | None = None,
    bins: int = 15,
    model_version: str | None = None,
    other_classes: Sequence[Any] = (),
    extra: Any = None,
    fallback: Any = None,
) -> Evaluation:
    """Score a bundle on labelled rows that it has not learned from, and test its promises.

    Args:
        bundle: What `fit` or `load` returned.
        scores: The model's own scores, in the form that the fit had them.
        labels: Each row's class, by name or by position. None or NaN leaves a row out.
        kind: What the scores are, if not the kind that the bundle was fitted on.
        features: Shape (n, D), if the bundle needs them.
        segments: Values to report on. They must include the bundle's own segment, if it has one.
        groups: Rows with the same value count as one in every interval.
        sample_weight: Shape (n,). As counts, they do not affect the tests of the promises.
        weight_kind: `counts` or `sampling`, if not what the fit had.
        bins: The bins of ECE and of the reliability diagram.
        model_version: The base model that made the scores, which must be the bundle's.
        other_classes: Real classes that the model has no score for. A row with such a label
            counts as an error, and as a miss of its set.
        extra: The columns that the bundle's costs name, if the table of scores lacks them.
        fallback: In a cascade, the second model's answers, if that table lacks them.

    Returns:
        The figures before and after calibration, and each promise's state.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> result = calibrant.evaluate(bundle, *calibrant.example_scores(2000, seed=1))
        >>> result.calibrated["nll"] < result.uncalibrated["nll"]
        True
        >>> result.promises[0]["name"], result.promises[0]["state"]
        ('coverage', 'kept')
    """
    given = Arguments(
        scores,
        labels,
        features,
        segments,
        sample_weight,
        groups,
        extra=extra,
        fallback=fallback,
        other_classes=other_classes,
    )
    rows = rows_for(bundle, given, kind, model_version, watch=False)
    rows = with_weight_kind(rows, weight_kind or rows.schema.weight_kind)
    return Evaluation(summary.evaluate(bundle, [with_labels_only(rows)], bins), bundle.settings)


def monitor(
    bundle: Bundle,
    scores: Any,
    labels: Any = None,
    *,
    kind: str | None = None,
    features: Any = None,
    segments: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    ids: Any = None,
    times: Any = None,
    labelling: str | None = None,
    model_version: str | None = None,
    other_classes: Sequence[Any] = (),
    extra: Any = None,
    fallback: Any = None,
    **settings: Any,
) -> Check:
    """Check whether rows have drifted from a bundle's fit, and whether its quality has degraded.

    Args:
        bundle: What `fit` or `load` returned.
        scores: The model's own scores, in the form that the fit had them.
        labels: Each row's class, with None where it is not known. The default is a table's own
            label column. Without any, only a shift that moves the scores can be seen.
        kind: What the scores are, if not the kind that the bundle was fitted on.
        features: Shape (n, D), if the bundle needs them or its clusters are to be watched.
        segments: A table or mapping of the segments to check, with the bundle's own if it has one.
        groups: Rows with the same value count as one in the tests of the promises.
        sample_weight: For rows that were sampled unevenly, as those of the fit were.
        ids: The ids that `predict` was given, which identify the audited rows.
        times: Each row's date, for `mature_after`.
        labelling: How rows got their labels, as `monitor.labels` has it: `fair`, `by_score` or
            `audit`. By default it checks that they are a representative sample.
        model_version: The base model that made the scores, which must be the bundle's.
        other_classes: Real classes that the model has no score for. A row with such a label
            counts as an error, and as a miss of its set.
        extra: The columns that the bundle's costs name, if the table of scores lacks them.
        fallback: In a cascade, the second model's answers, if that table lacks them.
        **settings: Keys of the `monitor` section of `params.yaml`, such as `min_shift`.

    Returns:
        The check. Its `shift` is True, False, or None when the rows are too few to tell.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> print(calibrant.monitor(bundle, *calibrant.example_scores(2000, seed=1)))
        No shift in 2,000 rows and 2,000 labels.
    """
    from ..engine.config.validation import params_of
    from ..engine.loop.step import check_once

    given = Arguments(
        scores,
        labels,
        features,
        segments,
        sample_weight,
        groups,
        ids,
        times,
        extra,
        fallback,
        other_classes=other_classes,
    )
    rows = rows_for(bundle, given, kind, model_version)
    if settings.get("mature_after") and times is None:
        raise InputError("mature_after needs each row's date. Pass times=.")
    if ids is None and (own := bundle.contract.ids(None, scores, len(rows))) is not None:
        rows = replace(rows, ids=own)
    return check_once(
        bundle,
        lambda: [rows],
        params_of(settings | {"labels": labelling}, ["monitor"], without=_OF_A_PROJECT),
        time.time(),
    )


def load(path: str | os.PathLike[str], model_version: str | None = None) -> Any:
    """Load a bundle or an estimator. From a folder, that needs NumPy alone.

    Args:
        path: A folder that `save` wrote, or `models:/NAME@ALIAS` or `models:/NAME/VERSION`. Those
            are found in the working folder's project, or at `MLFLOW_TRACKING_URI`.
        model_version: The base model that the bundle must be for. With `@champion`, it picks that
            model's champion in place of the default's.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores(), classes=["cat", "dog", "fox"])
        >>> bundle.save("bundle")
        >>> calibrant.load("bundle").classes
        ('cat', 'dog', 'fox')
    """
    if not os.fspath(path).startswith(REGISTERED):
        if model_version is None:
            return saving.load(path)
        (bundle := load_bundle(path)).contract.check_model(model_version)
        return bundle
    from ..adapters.files.params import project_params
    from ..adapters.registry.lookup import registered_bundle

    return registered_bundle(os.fspath(path), project_params(), model_version)


def rows_for(
    bundle: Any, given: Arguments, kind: str | None, model_version: str | None, watch: bool = True
) -> Rows:
    """A caller's arguments, as rows that meet a bundle's contract."""
    if not isinstance(bundle, Bundle):
        raise InputError(
            f"The first argument must be a bundle, from calibrant.fit or calibrant.load, but is a "
            f"{type(bundle).__name__}. For probabilities alone, use calibrant.metrics."
        )
    contract = bundle.contract
    contract.check_model(contract.declared_model(model_version, given.scores))
    declared = None if kind is None else as_kind(kind)
    return given.to_apply(contract, declared, watch=watch and bundle.baseline is not None)
