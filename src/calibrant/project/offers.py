"""Registering a challenger that is corrected for a new class mix."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from ..bundle import Bundle
from ..bundle.saving import content_hash, save
from ..config.params import Params
from ..core.rows import Rows
from ..fitting.bundling import REFERENCE_ROWS
from ..fitting.splitting import sample_rows
from ..lifecycle.class_mix import CAVEAT, corrected_for_mix, mix_distance
from ..registry.packaging import fetch_bundle
from ..registry.store import open_store
from ..registry.tracking import start_run
from ..registry.versions import CHALLENGER, WAITING, Version, Versions
from .registering import add_version, fetch_learned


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
            and mix_distance(fetch_bundle(offer.source).class_prior, corrected.class_prior)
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
