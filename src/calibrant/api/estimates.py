"""`calibrant.sample` and `calibrant.estimate`, for rows whose labels are yet to come."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.estimator import whole
from ..core.inputs.arrays import Frame, as_names
from ..core.inputs.in_memory import ArrayColumn
from ..core.inputs.labels import match_labels
from ..core.numerics import Array
from ..core.rows import Rows
from ..engine.estimates.figures import Estimate
from ..model.bundle.bundle import Bundle
from .arguments import Arguments
from .functions import rows_for


def sample(
    bundle: Bundle,
    scores: Any,
    n: int = 200,
    *,
    kind: str | None = None,
    features: Any = None,
    segments: Any = None,
    sample_weight: Any = None,
    ids: Any = None,
    seed: int = 0,
    model_version: str | None = None,
    extra: Any = None,
) -> dict[str, Array]:
    """Pick the rows that are most worth labelling, at random but favouring the doubtful ones.

    Args:
        bundle: What `fit` or `load` returned.
        scores: The model's own scores, in the form that the fit had them.
        n: How many rows to pick.
        kind: What the scores are, if not the kind that the bundle was fitted on.
        features: Shape (n, D), if the fit had them.
        segments: A table or mapping of the segments that the bundle needs.
        sample_weight: How much each row counts in the figures.
        ids: Each row's id. The default is a table's own id column, or else the row's position.
        seed: Another gives another draw.
        model_version: The base model that made the scores, which must be the bundle's.
        extra: The columns that the bundle's costs name, if the table of scores lacks them.

    Returns:
        The columns `id` and `inclusion`, each row's chance of being picked. Add `label`, and give
        them to `estimate`. To fit on those rows, pass `sample_weight=1 / inclusion` and
        `weight_kind="sampling"`.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores())
        >>> logits, labels = calibrant.example_scores(seed=1)
        >>> chosen = calibrant.sample(bundle, logits, 200)
        >>> chosen["label"] = labels[chosen["id"]]
        >>> calibrant.estimate(bundle, logits, chosen).labels
        200
    """
    from ..engine.estimates.sampling import INCLUSION, choose

    whole(1).check("n", n)
    given = Arguments(scores, None, features, segments, sample_weight, ids=ids, extra=extra)
    rows, has_ids = _rows(bundle, given, kind, model_version)
    chosen = choose(bundle, [rows], n, seed)
    return {"id": chosen.ids if has_ids else chosen.positions, INCLUSION: chosen.inclusion}


def estimate(
    bundle: Bundle,
    scores: Any,
    sample: Any = None,
    *,
    kind: str | None = None,
    features: Any = None,
    segments: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    ids: Any = None,
    model_version: str | None = None,
    other_classes: Sequence[Any] = (),
    extra: Any = None,
) -> Estimate:
    """Estimate a bundle's accuracy, errors and cost on rows that have no labels, or few.

    Without labels, the figures come from the calibrated probabilities, corrected for any label
    shift. Under other drift they are not `reliable`, and if it trips the guard they are withheld.
    With a labelled sample they hold under any shift (prediction-powered inference).

    Args:
        bundle: What `fit` or `load` returned.
        scores: The model's own scores, in the form that the fit had them.
        sample: What `sample` returned for these rows, as a mapping or a table, with a `label` for
            each.
        kind: What the scores are, if not the kind that the bundle was fitted on.
        features: Shape (n, D). Give them if the fit had them, since they show more drift.
        segments: A table or mapping of the segments that the bundle needs.
        groups: Rows with the same value count as one, in an estimate without labels.
        sample_weight: How much each row counts in the figures.
        ids: Those that `sample` was given, if any.
        model_version: The base model that made the scores, which must be the bundle's.
        other_classes: Real classes that the model has no score for, which count as errors.
        extra: The columns that the bundle's costs name, if the table of scores lacks them.

    Example:
        >>> import calibrant
        >>> bundle = calibrant.fit(*calibrant.example_scores())
        >>> logits, _ = calibrant.example_scores(seed=1)
        >>> calibrant.estimate(bundle, logits).reliable
        True
        >>> calibrant.estimate(bundle, 10 * logits).reliable
        False
    """
    from ..engine.estimates.sampling import INCLUSION, LabelledSample, estimate_with
    from ..engine.estimates.unlabelled import estimate_from

    columns = features, segments, sample_weight, groups, ids
    given = Arguments(scores, None, *columns, extra=extra, other_classes=other_classes)
    rows, _ = _rows(bundle, given, kind, model_version)
    if sample is None:
        return estimate_from(bundle, [rows])
    if (frame := Frame.of(sample)) is None or not all(map(frame.find, ("id", INCLUSION, "label"))):
        raise InputError(
            f"sample needs the `id` and `{INCLUSION}` that calibrant.sample gave, and a `label` "
            "for each row."
        )
    count = np.size(frame.column("id"))
    labelled = LabelledSample.of(
        as_names(frame.column("id"), "sample['id']", count),
        ArrayColumn(frame.column(INCLUSION), f"sample[{INCLUSION!r}]", count).numbers(),
        match_labels(frame.column("label"), rows.schema.label_names, count),
        "sample",
    )
    return estimate_with(bundle, [rows], labelled)


def _rows(
    bundle: Bundle, given: Arguments, kind: str | None, model_version: str | None
) -> tuple[Rows, bool]:
    """The rows, and whether their ids are their own."""
    rows = rows_for(bundle, given, kind, model_version)
    ids = bundle.contract.ids(given.ids, given.scores, len(rows))
    return (rows, False) if ids is None else (replace(rows, ids=ids), True)
