"""Simulated models whose true probabilities are known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from calibrant.adapters.project.intake import Intake, Recipient
from calibrant.core.rows import Rows, Schema, concatenate
from calibrant.engine.config.data import DataSettings
from calibrant.engine.config.validation import checked_params
from calibrant.engine.evaluate.outcomes import calibrate_rows
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.monitor.history import Arrival, Period, Production

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the real data is absent")

CLASSES = ("spam", "ham", "eggs")  # not in sorted order


def draw(probabilities, random):
    return (probabilities.cumsum(axis=1) < random.random((len(probabilities), 1))).sum(axis=1)


def overconfident(rows, classes=4, temperature=2.5, seed=0, spread=2.0, bias=0.0):
    """Logits that are calibrated once divided by `temperature` and given `bias`."""
    random = np.random.default_rng(seed)
    true = random.normal(0, spread, (rows, classes))
    return (true - bias) * temperature, draw(softmax(true, axis=1), random)


def as_rows(logits, labels, prefix="row", features=None, **columns):
    classes = CLASSES if logits.shape[1] == 3 else tuple(map(str, range(logits.shape[1])))
    ids = np.array([f"{prefix}{number}" for number in range(len(labels))])
    logits = logits.astype(np.float32)
    return Rows(Schema(classes), ids, logits, labels, features, **columns)


def make_params(**sections):
    methods = {"methods": {"identity": {}, "temperature": {}}}
    usual = {"fit": methods, "conformal": {"score": "lac"}, "decisions": {"max_error": 0.15}}
    return checked_params(usual | sections, "test")


def make_bundle(rows=4000, seed=0, temperature=2.5, **sections):
    data = as_rows(*overconfident(rows, 3, temperature, seed), prefix=f"bundle{seed}-")
    return fit_bundle(data[: rows // 2], data[rows // 2 :], make_params(**sections))


def predictions_table(rows, seed=0, temperature=2.5, prefix="row"):
    logits, labels = overconfident(rows, 3, temperature, seed)
    table = pd.DataFrame(logits.round(4), columns=[f"logit_{name}" for name in CLASSES])
    table.insert(0, "id", [f"{prefix}{number}" for number in range(rows)])
    return table.assign(label=np.array(CLASSES)[labels])


def rare_events(rows, seed=0):
    """A model's inflated log-odds of a 2% event, whether it happened, and its true chance."""
    random = np.random.default_rng(seed)
    odds = random.normal(-5.15, 1.7, rows)
    chance = 1 / (1 + np.exp(-odds))
    return 0.8 * odds + 2, (random.random(rows) < chance).astype(int), chance


def customers(rows, seed=0, effect=1.5):
    """A table whose `logit` misses an effect in two groups, with each row's true `chance`."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "logit": random.normal(-1, 1.2, rows),
            "age": np.where(random.random(rows) < 0.15, np.nan, random.integers(18, 80, rows)),
            "plan": random.choice(
                ["monthly", "yearly", "trial", None], rows, p=[0.4, 0.3, 0.2, 0.1]
            ),
            "zone": pd.Categorical(random.choice([30, 10, 20], rows)),
            "spend": random.lognormal(5, 1, rows).round(2),
        }
    )
    missed = 1.0 * ((table.plan == "monthly") & (table.age > 50)) - table.age.isna()
    chance = 1 / (1 + np.exp(-table.logit - effect * missed))
    return table.assign(chance=chance, label=(random.random(rows) < chance).astype(int))


def production_of(days, new=1):
    """One period a day, the oldest first. The last `new` have not been checked."""
    day, now = 86_400, 1.7e9
    periods = [
        Period(
            read=[Arrival(rows, now - age * day)].copy,
            rows=len(rows),
            labels=len(rows.labelled()),
            new_labels=len(rows.labelled()) * (age < new),
        )
        for age, rows in enumerate(reversed(days))
    ]
    return Production(
        periods=periods.copy,
        new_rows=sum(period.rows for period in periods[:new]),
        new_labels=sum(period.new_labels for period in periods),
        now=now,
        last_check=now - new * day,
    )


def stored_rows(store, model="model"):
    snapshot = store.snapshot(model)
    return concatenate(rows for batch in snapshot.batches for rows, _ in snapshot.read(batch))


def unchecked(store, model="model"):
    """The rows and the labels that have come since the last check."""
    snapshot = store.snapshot(model)
    checked = snapshot.checks[-1].last_batch if snapshot.checks else 0
    return sum(one.rows for one in snapshot.batches if one.number > checked), snapshot.new_labels


def intake_for(bundle, folder, store, model="model", settings=None, **options):
    """An intake for one base model."""
    reading = bundle.contract, settings or DataSettings()
    return Intake(folder, store, [Recipient(model, model, lambda: reading)], **options)


def two_models(rows, seed, prefix=None, drift=1.0):
    """The same rows, scored by m1 and by the better m2, which has its classes in another order.

    With `drift`, m2's logits are that many times too large for its bundle.
    """
    random = np.random.default_rng(seed)
    true = random.normal(0, 2.5, (rows, 3))
    labels = np.array(CLASSES)[draw(softmax(true, axis=1), random)]
    ids = [f"{prefix or seed}-{number}" for number in range(rows)]
    first = 2.5 * (true + random.normal(0, 1.5, true.shape))
    second = drift * 0.8 * (true + random.normal(0, 0.4, true.shape))
    return [
        pd.DataFrame(logits.round(4), columns=[f"logit_{name}" for name in CLASSES])
        .iloc[:, order]
        .assign(id=ids, label=labels)
        for logits, order in ((first, [0, 1, 2]), (second, [2, 0, 1]))
    ]


TAGS = ("toxic", "spam", "insult", "threat", "ad")  # not in sorted order


def tagged(rows, labels=5, seed=0, scale=2.0, bias=0.0):
    """Multi-label logits, 0 or 1 for each, and its true probability. Later labels are rarer."""
    random = np.random.default_rng(seed)
    true = random.normal(np.linspace(-1, -4, labels), 2, (rows, labels))
    true += random.normal(0, 0.7, (rows, 1))
    chances = expit(true)
    return scale * true + 1 + bias, (random.random(true.shape) < chances).astype(int), chances


def tagged_table(rows, prefix="row", **how):
    """The same with ids, a `logit_` column for each tag, and each row's tags as text."""
    logits, marks, _ = tagged(rows, **how)
    table = pd.DataFrame(logits, columns=[f"logit_{tag}" for tag in TAGS])
    lists = ["|".join(np.array(TAGS)[row == 1]) or "[]" for row in marks]
    return table.assign(id=[f"{prefix}{number}" for number in range(rows)], labels=lists)


def predict_rows(bundle, rows):
    return bundle.decide(calibrate_rows(bundle, rows), ids=rows.ids)
