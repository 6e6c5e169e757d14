"""Telling another base model's scores from drift, on pairs of real models."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibrant import Bundle
from calibrant.config import Params
from calibrant.core.numerics import Array, at_labels, log_softmax
from calibrant.core.rows import NO_LABEL, Rows, Schema
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.attribution import other_models_share

from .common import data_folder, logit_sets, print_table
from .tables import models, tables

ROWS, SHARES = 2000, (0.1, 0.3, 1.0)
_PARAMS = Params(fit={"methods": {"temperature": {}, "structured": {}}})  # type: ignore[arg-type]
_LEAST = _PARAMS.monitor.min_shift / 2
Outputs = tuple[Array, Array]


class Model(NamedTuple):
    """A base model's bundle, and its scores on later rows."""

    bundle: Bundle
    later: Rows

    @classmethod
    def of(cls, fit: Outputs, later: Outputs, is_reversed: bool) -> "Model":
        """Fit on 3,000 rows, with the classes in their own order or the reverse."""
        rows = [_rows(*part, is_reversed) for part in (fit, later)]
        return cls(fit_bundle(rows[0][:2000], rows[0][2000:3000], _PARAMS), rows[1])


def _rows(logits: Array, labels: Array, is_reversed: bool) -> Rows:
    classes = tuple(map(str, range(count := logits.shape[1])))
    if is_reversed:
        classes, logits, labels = classes[::-1], logits[:, ::-1], count - 1 - labels
    ids = np.arange(len(labels)).astype(str)
    return Rows(Schema(classes), ids, np.ascontiguousarray(logits, "f4"), labels.astype(np.int64))


def families(folder: Path) -> Iterator[list[tuple[Outputs, Outputs]]]:
    """Several models of one task: three on each CIFAR, and four on each of five tables."""
    sets = logit_sets(folder)
    for task in ("cifar10_", "cifar100_"):
        yield [(data[:2], data[2:]) for name, data in sets.items() if name.startswith(task)]
    for _, table in tables(folder / "tables"):
        train, *rest = table.parts(0)
        kinds = ("forest", "boosting", "weighted logistic", "MLP")
        fitted = (models(0)[kind].fit(*train) for kind in kinds)
        yield [
            tuple((np.log(m.predict_proba(part.inputs) + 1e-4), part.labels) for part in rest)  # type: ignore[misc]
            for m in fitted
        ]


def drifts(rows: Rows, random: np.random.Generator) -> Iterator[tuple[str, Rows]]:
    """A model's own scores, after each kind of drift."""

    def drawn(weights: Array) -> Rows:
        return rows[random.choice(len(rows), ROWS, p=weights / weights.sum())]

    some, count = rows[:ROWS], len(rows.schema.classes)
    noisy = np.where(random.random(ROWS) < 0.1, random.permutation(some.labels), some.labels)
    yield "none", some
    yield "logits × 1.5", replace(some, logits=1.5 * some.logits)
    yield "logits × 0.7", replace(some, logits=0.7 * some.logits)
    yield "label shift", drawn(1 + 2.0 * (rows.labels >= count / 2))
    yield "harder rows", drawn(1 + 2.0 * (rows.logits.argmax(axis=1) != rows.labels))
    yield "10% of labels shuffled", replace(some, labels=noisy)


def mixed(own: Rows, other: Rows, share: float) -> Rows:
    """The first rows have the other model's logits as it orders them, and every label is right."""
    count = int(share * ROWS)
    names = np.array(other.schema.classes)[other.labels[:count]]
    labels = [own.schema.classes.index(name) for name in names]
    return replace(
        own[:ROWS],
        logits=np.concatenate([other.logits[:count], own.logits[count:ROWS]]),
        labels=np.concatenate([labels, own.labels[count:ROWS]]),
    )


def harm(own: Model, rows: Rows) -> float:
    """The rise in NLL on its own scores, if a model's calibrator were refitted on some rows."""
    losses = []
    for learned in (rows, own.later[:ROWS]):
        bundle, test = fit_bundle(learned, learned, _PARAMS), own.later[ROWS:]
        losses.append(-at_labels(log_softmax(bundle.calibrated_logits(test.logits)), test.labels))
    return float(losses[0].mean() / losses[1].mean() - 1)


def main() -> None:
    """Print how often each kind of rows is set aside."""
    aside, missed = defaultdict[str, list[list[bool]]](list), defaultdict[str, list[float]](list)
    for family in families(data_folder(__doc__)):
        fitted = [[Model.of(*model, order) for order in (False, True)] for model in family]
        for (mine, theirs), order in product(permutations(fitted, 2), (0, 1)):
            own, other = mine[0], theirs[order]
            cases = {f"Drift: {k}": v for k, v in drifts(own.later, np.random.default_rng(0))}
            for share in SHARES:
                name = f"{share:.0%} another model's, classes {'reversed' if order else 'alike'}"
                cases[name] = mixed(own.later, other.later, share)
            for name, rows in cases.items():
                both = replace(rows, labels=np.full(ROWS, NO_LABEL)), rows
                found = [
                    bool(other_models_share(r, own.bundle, other.bundle, _LEAST)) for r in both
                ]
                aside[name].append(found)
                if "another" in name and not found[1]:
                    missed[name].append(harm(own, rows))
    lines = (
        [
            name,
            len(found),
            *(f"{share:.0%}" for share in np.mean(found, axis=0)),
            f"{np.median(missed[name]):+.1%}, {max(missed[name]):+.1%}" if missed[name] else "",
        ]
        for name, found in aside.items()
    )
    header = [
        "Rows",
        "Cases",
        "Set aside, no labels",
        "With labels",
        "NLL if missed: median, worst",
    ]
    print_table(f"{ROWS:,} rows that name no base model", header, lines)


if __name__ == "__main__":
    main()
