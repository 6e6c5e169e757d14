"""A challenger for when the class mix has moved and there are no labels yet."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..bundle.bundle import Bundle
from ..config.params import Params
from ..decisions import estimate_prior
from ..core.numerics import Array
from ..evaluation.outcomes import observe, predict_rows
from ..bundle.saving import content_hash, save
from ..registry.packaging import fetch_bundle
from ..registry.store import open_store
from ..registry.tracking import start_run
from ..registry.versions import CHALLENGER, WAITING, Version, Versions
from ..core.rows import Rows
from ..fitting.splitting import sample_rows
from ..fitting.steps import REFERENCE_ROWS
from .loop import make_monitor
from ..project.registering import add_version, fetch_learned

CAVEAT = (
    "It is corrected for a new class mix without labels. Its guarantees on coverage and on "
    "accepted errors need new labels before they hold again."
)


def corrected_for_mix(bundle: Bundle, rows: Rows, params: Params) -> Bundle | None:
    """The bundle under the rows' class mix, if that mix explains all that has moved."""
    monitor, prediction = make_monitor(params), predict_rows(bundle, rows)
    prior = estimate_prior(prediction.probabilities, bundle.class_prior)
    if _distance(prior, bundle.class_prior) < monitor.min_shift / 2:
        return None
    if not monitor.explained_by_mix(bundle, observe(bundle, rows, prediction), prior):
        return None
    earlier = 0 if bundle.prior_shift is None else bundle.prior_shift
    shift = earlier + np.log(prior / bundle.class_prior)
    corrected = replace(bundle, class_prior=prior, prior_shift=shift, notes=(*bundle.notes, CAVEAT))
    return replace(corrected, reference=vars(observe(corrected, rows)))


def offer_for_new_mix(
    champion: Version, bundle: Bundle, recent: Iterable[Rows], params: Params
) -> str | None:
    """Register the corrected bundle as the challenger, and say so. It is never promoted unasked."""
    corrected = corrected_for_mix(bundle, sample_rows(recent, REFERENCE_ROWS, params.seed), params)
    if corrected is None:
        return None
    with open_store() as store, TemporaryDirectory() as scratch:
        versions, files = Versions(store, params.registry.name), Path(scratch, "files")
        offer = versions.aliased(CHALLENGER)
        if not (
            offer
            and offer.tags.get("corrects") == str(champion.number)
            and _distance(fetch_bundle(offer.source).class_prior, corrected.class_prior)
            < params.monitor.min_shift / 2
        ):
            save(corrected, folder := Path(scratch, "bundle"))
            fetch_learned(store, champion, files)
            tags = {
                "bundle": content_hash(folder),
                "model": champion.tags["model"],
                "method": f"version {champion.number} under a new class mix",
                "corrects": str(champion.number),
                "gate": WAITING,
                "reasons": json.dumps([CAVEAT]),
            }
            with start_run(store, versions.name, "adapt to class mix", tags) as run:
                offer = add_version(run, versions, folder, files, tags, params)
            versions.challenge(offer)
    return (
        f"Only the class mix has moved, so version {offer.number} is on offer. {CAVEAT} "
        f"To use it: calibrant promote {offer.number}"
    )


def _distance(one: Array, other: Array) -> float:
    return float(np.abs(one - other).sum() / 2)
