"""Versions that wait for a person: offering one for a new class mix, and withdrawing any."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...engine.fit.bundling import REFERENCE_ROWS
from ...engine.fit.splitting import sample_rows
from ...engine.gate.gate import Champion, why_no_rival
from ...engine.loop.refit import CAVEAT, corrected_for_priors, prior_distance
from ...engine.loop.step import Turn
from ...model.bundle.saving import content_hash, save
from ..registry.connection import open_mlflow
from ..registry.packaging import fetch_bundle
from ..registry.tracking import start_run
from ..registry.versions import CHALLENGER, WAITING, Version, Versions
from .registering import add_version, fetch_learned

_MOST_TESTED = 3


def offer_for_new_mix(champion: Version, turn: Turn) -> str | None:
    """Register the corrected bundle as the challenger, and say so. It is never promoted unasked."""
    params = turn.params
    recent = sample_rows(turn.recent(), REFERENCE_ROWS, params.seed)
    corrected = corrected_for_priors(turn.champion, recent, params)
    if corrected is None or turn.objection_to(corrected):
        return None
    with open_mlflow() as store, TemporaryDirectory() as scratch:
        versions, files = Versions(store, params.registry.name), Path(scratch, "files")
        offer = versions.aliased(CHALLENGER)
        if not (
            offer
            and offer.tags.get("corrects") == str(champion.number)
            and prior_distance(fetch_bundle(offer.source).class_prior, corrected.class_prior)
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
            name = f"corrected v{champion.number} for a new class mix"
            with start_run(
                store, versions.name, name, tags | {"kind": "adapt to class mix"}
            ) as run:
                offer = add_version(run, versions, folder, files, tags, params)
            versions.challenge(offer)
    if not offer.awaits_approval:
        return None
    return (
        f"Only the class mix has moved, so version {offer.number} is on offer. {CAVEAT} "
        f"To use it: calibrant promote {offer.number}"
    )


def withdraw_refuted(versions: Versions, champion: Version, turn: Turn) -> Iterator[str]:
    """Test the latest waiting versions on any new labels, and withdraw those that fail."""
    waiting = (one for one in versions.all() if one.awaits_approval and "steers" not in one.tags)
    rival = Champion(turn.champion, np.empty(0, np.uint64))
    for version in [one for one in waiting if one.tags["model"] == champion.tags["model"]][
        -_MOST_TESTED:
    ]:
        bundle = fetch_bundle(version.source)
        if not why_no_rival(bundle, rival) and (objection := turn.objection_to(bundle)):
            versions.withdraw(version, objection)
            yield f"Version {version.number} is withdrawn. {objection}"
