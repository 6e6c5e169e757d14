"""Selection bias in labels: which labels the loop uses, and what it says of the rest."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import calibrant
from calibrant.config import Params
from calibrant.engine.evaluate.outcomes import observe
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.gate.candidates import change_between
from calibrant.engine.loop.step import Action, decide
from tests.synthetic import (
    as_rows,
    make_bundle,
    make_params,
    overconfident,
    production_of,
    rare_events,
)

STEERING = {"recalibrate": {"steer": True}}


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000, decisions={"max_error": 0.15, "audit_rate": 0.2})


@pytest.fixture(scope="module")
def plain(bundle):
    return replace(bundle, audit_share=None)


def day(seed, rows=3000, temperature=2.5):
    return as_rows(*overconfident(rows, 3, temperature, seed), prefix=f"{seed}-")


def loans(seed, rows=5000, blur=0.0, factor=1):
    odds, _, chance = rare_events(rows, seed)
    random = np.random.default_rng(seed + 1000)
    labels = 1 * (random.random(rows) < factor * chance)
    logits = np.column_stack([0 * odds, odds + blur * random.normal(size=rows)])
    return as_rows(logits, labels, prefix=f"{seed}-")


@cache
def lender(blur=0.0):
    rows = loans(0, 40_000, blur)
    return fit_bundle(rows[:20_000], rows[20_000:], make_params(fit={"methods": {"platt": {}}}))


def only(rows, labelled):
    return replace(rows, labels=np.where(labelled, rows.labels, -1))


def by_chance(rows, share, seed=0):
    return np.random.default_rng(seed).random(len(rows)) < share


def escalated(bundle, rows):
    return ~bundle.predict(rows.logits, ids=rows.ids).accept


def decision(bundle, days, new=1, **monitor):
    return decide(bundle, production_of(days, new), make_params(monitor=monitor, **STEERING))


def states(check):
    return {
        one["name"]: one["state"] for one in check.promises if one["name"] != "false_alarm_rate"
    }


@pytest.mark.parametrize("seed", range(1, 6))
def test_labels_for_escalated_rows_alone_change_nothing_and_name_the_settings(plain, seed):
    found = decision(plain, [only(rows := day(seed), escalated(plain, rows))])
    assert (found.action, found.update, found.findings.check.shift) == (Action.ALERT, None, False)
    assert set(states(found.findings.check).values()) == {"unknown"}
    for setting in ("decisions.audit_rate", "monitor.labels: by_score", "monitor.mature_after"):
        assert setting in str(found.findings.check)


@pytest.mark.parametrize(("blur", "rows"), [(0, 20_000), (0, 2000), (5, 20_000), (50, 20_000)])
def test_positives_that_are_reported_first_change_nothing_however_weak_the_model(blur, rows):
    champion = lender(blur)
    for seed in range(1, 6):
        new = loans(seed, rows, blur)
        found = decision(champion, [only(new, (new.labels == 1) | by_chance(new, 0.3, seed))])
        assert found.action is not Action.REFIT and found.update is None
        assert found.action is Action.ALERT or rows < 20_000
        assert "mature_after" in str(found.findings.check)


def test_a_real_rise_under_random_labels_is_trusted_once_the_scores_rule_out_bias():
    champion, new = lender(), loans(1, 60_000, factor=2.5)
    assert decision(champion, [only(new, by_chance(new, 0.3))]).action is Action.REFIT
    weak, new = lender(blur=50), loans(1, 60_000, blur=50, factor=2.5)
    days = [only(new, by_chance(new, 0.3))]
    assert (decision(weak, days).findings.labels.kind, decision(weak, days).action) == (
        "unproven",
        Action.ALERT,
    )
    assert decision(weak, days, labels="fair").action is Action.REFIT


def test_random_labels_are_seldom_called_biased_even_in_groups(plain):
    rejected = 0
    for seed in range(60):
        group = np.arange(300).repeat(10)
        copies = replace(
            day(seed, 300)[group], ids=np.arange(3000).astype(str), groups=group.astype(str)
        )
        single = only(rows := day(seed, 1000), by_chance(rows, 0.3, seed))
        grouped = only(copies, by_chance(range(300), 0.3, seed)[group])
        rejected += sum(
            decision(plain, [one]).findings.labels.kind != "fair" for one in (single, grouped)
        )
    assert rejected <= 3


def test_labels_from_one_segment_are_biased(plain):
    sites = np.where(np.arange(3000) % 2, "north", "south")
    rows = only(replace(day(1), segments={"site": sites}), sites == "north")
    assert "differ in site" in str(decision(plain, [rows]).findings.check)


def test_a_bias_is_seen_when_it_begins_and_forgotten_when_it_ends(plain):
    unbiased = [only(rows := day(seed, 1000), by_chance(rows, 0.3, seed)) for seed in range(40)]
    biased = only(rows := day(99, 1000), escalated(plain, rows))
    assert decision(plain, [*unbiased, biased]).findings.labels.kind == "unfair"
    after = decision(plain, [biased, day(100, 1000)]).findings.labels
    assert (after.kind, len(after.history)) == ("fair", 1000)


def test_rows_that_are_too_recent_to_be_labelled_are_no_bias(plain):
    rows = day(1)
    rows = rows[np.argsort(np.ptp(rows.logits, axis=1))]  # each hour's rows differ from the last's
    rows = only(rows, np.arange(3000) < 2000)
    assert decision(plain, [rows]).findings.labels.kind == "unfair"
    assert decision(plain, [replace(rows, times=np.arange(3000.0))]).findings.labels.kind == "fair"


def test_labels_declared_representative_are_used_but_a_contradiction_is_reported(plain):
    found = decision(plain, [only(rows := day(1), escalated(plain, rows))], labels="fair")
    assert found.findings.labels.usable and "not representative" in str(found.findings.check)


def test_only_mature_rows_count_and_they_are_new_on_the_day_that_they_mature():
    champion, days = lender(), [loans(seed) for seed in range(1, 8)]
    days[3:] = [only(rows, rows.labels == 1) for rows in days[3:]]
    found = decision(champion, days, mature_after="4d")
    assert (
        found.findings.labels.kind,
        len(found.findings.labels.history),
        found.findings.labels.fresh,
    ) == (
        "fair",
        15_000,
        5000,
    )
    assert "The newest labelled row is 4 days old." in found.findings.check.describe()
    assert "over 60d old" in str(decision(champion, days, mature_after="60d").findings.check)
    assert decision(champion, days, mature_after="2d").findings.labels.kind == "unfair"


@pytest.mark.parametrize("text", [60, "60", "2m", "soon"])
def test_a_duration_needs_a_clear_unit(text):
    with pytest.raises(ValueError, match="such as 60d"):
        Params(monitor={"mature_after": text})


def test_labels_by_score_are_weighted_back_to_the_population(plain):
    rows = day(1, 30_000)
    truth = {
        one["name"]: one["observed"] for one in decision(plain, [rows]).findings.check.promises
    }
    days = [only(rows, escalated(plain, rows) | by_chance(rows, 0.15))]
    found = decision(plain, days, labels="by_score")
    assert found.action is Action.KEEP and found.update
    for test in found.findings.check.promises:
        assert test["observed"] == pytest.approx(truth[test["name"]], abs=0.012)


def test_a_refit_on_labels_by_score_still_has_to_beat_the_champion(plain):
    rows = day(1, 20_000, temperature=5)
    found = decision(
        plain, [only(rows, escalated(plain, rows) | by_chance(rows, 0.2))], labels="by_score"
    )
    window = found.findings.window
    challenger = fit_bundle(window[::2], window[1::2], make_params())
    assert found.action is Action.REFIT and change_between(plain, challenger) is None
    assert observe(challenger, day(2, 20_000, 5)).covered.mean() == pytest.approx(0.9, abs=0.02)


def test_scores_that_are_never_labelled_leave_their_promises_unknown(plain):
    rows = day(1, 10_000)
    accepted = ~escalated(plain, rows)
    unseen = decision(plain, [only(rows, ~accepted)], labels="by_score")
    assert (unseen.action, unseen.update) == (Action.KEEP, None)
    assert states(unseen.findings.check) == {"coverage": "unknown", "accepted_error": "unknown"}
    assert unseen.findings.check.as_data()["harm"] is None and "never labelled" in str(
        unseen.findings.check
    )

    degraded = replace(rows, labels=np.where(np.arange(10_000) % 3, rows.labels, 0))
    approved = decision(plain, [only(degraded, accepted)], labels="by_score")
    assert states(approved.findings.check) == {"coverage": "unknown", "accepted_error": "broken"}
    assert (approved.action, approved.update) == (Action.ALERT, None)


@pytest.mark.parametrize("declared", ["audit", None])
def test_an_audit_makes_escalated_labels_usable_from_the_day_that_it_began(bundle, declared):
    before, rows = day(1), day(2, 6000)
    audit = bundle.predict(rows.logits, ids=rows.ids).audit
    days = [only(before, escalated(bundle, before)), only(rows, audit | escalated(bundle, rows))]
    found = decision(bundle, days, labels=declared)
    assert found.findings.labels.history.rows.ids.tolist() == rows.ids[audit].tolist()
    assert found.action is Action.KEEP and found.update
    assert decision(bundle, days[:1], labels=declared).action is Action.ALERT


def test_an_audit_that_nothing_marks_is_reported(plain):
    found = decision(plain, [day(1)], labels="audit")
    assert found.action is Action.ALERT and "decisions.audit_rate" in str(found.findings.check)


def test_the_audit_follows_the_id_and_never_the_scores(bundle, plain, tmp_path):
    ids, tied = np.arange(20_000), np.zeros((20_000, 3))
    marked = bundle.predict(tied, ids=ids).audit
    assert marked.mean() == pytest.approx(0.2, abs=0.01)
    table = pd.DataFrame({"id": ids[::-1] * 1.0, "logits": list(day(1, 20_000).logits)})
    bundle.save(tmp_path)
    assert calibrant.load(tmp_path).predict(table).audit.tolist() == marked[::-1].tolist()
    with pytest.warns(UserWarning, match="Pass ids="):
        assert 0.15 < bundle.predict(tied).audit.mean() < 0.25
    assert not plain.predict(tied).audit.any()


@pytest.mark.parametrize("are_blurred", [False, True])
def test_rare_positives_that_are_reported_last_change_nothing(are_blurred):
    champion, new = lender(), loans(1, 20_000, factor=0.9)
    new = replace(new, labels=new.labels[::-1]) if are_blurred else new
    assert (new.labels == 0).mean() > 0.98
    found = decision(champion, [only(new, new.labels == 0)])
    assert (found.action, found.update) == (Action.ALERT, None)


def test_by_score_is_no_cover_for_labels_that_are_chosen_by_outcome():
    champion, new = lender(), loans(1, 30_000)
    biased = decision(
        champion, [only(new, (new.labels == 1) | by_chance(new, 0.3))], labels="by_score"
    )
    assert (biased.findings.labels.kind, biased.update) == ("unproven", None)
    risen = loans(2, 30_000, factor=2.5)
    chosen = only(risen, (risen.logits[:, 1] > -1) | by_chance(risen, 0.3))
    assert decision(champion, [chosen], labels="by_score").action is Action.REFIT


def test_mature_labels_are_found_behind_any_number_of_young_periods(plain):
    young = [day(2, 1)] * 1100
    assert (
        len(decision(plain, [day(1), *young], mature_after="1100d").findings.labels.history) == 3000
    )


def test_a_fit_or_an_evaluation_on_biased_labels_is_warned_of(plain):
    rows = day(1)
    labels = [
        label if keep else None
        for label, keep in zip(rows.labels, escalated(plain, rows), strict=True)
    ]
    with pytest.warns(UserWarning, match="not representative"):
        calibrant.evaluate(plain, rows.logits, labels)


@pytest.mark.parametrize(("declared", "days"), [(None, 1), ("audit", 8)])
def test_an_old_audit_does_not_hide_that_all_new_labels_are_biased(bundle, declared, days):
    biased = [only(rows := day(n), rows.labels == 0) for n in range(2, 2 + days)]
    assert decision(bundle, [day(1), *biased], labels=declared).action is Action.ALERT


def test_a_backfill_is_used_only_for_want_of_later_labels(plain):
    for today, used in ((day(2), 3000), (only(day(2), False), 5000)):
        production = production_of([day(1, 5000), today], new=2)
        new, old = production.periods()
        production = replace(production, periods=[new, replace(old, is_backfill=True)].copy)
        assert len(decide(plain, production, make_params()).findings.labels.history) == used
