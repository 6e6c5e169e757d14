"""Applying a bundle to a file of any size."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ..bundle import Bundle
from ..core.rows import Rows
from ..evaluation.outcomes import predict_rows
from ..io.results import Results, results_of, write_results
from ..system.compute import map_ordered


def _score(bundle: Bundle, alpha: float | None, prefix: str, rows: Rows) -> Results:
    return results_of(rows, predict_rows(bundle, rows.with_id_prefix(prefix), alpha))


def score_to_file(
    bundle: Bundle,
    batches: Iterable[Rows],
    output: Path,
    alpha: float | None,
    scheduler: str | None,
    id_prefix: str = "",
) -> dict[str, int]:
    """Write each row's prediction, here or through Dask, and count the rows by decision.

    The audit is drawn from the ids as the ledger will have them, with their `id_prefix`.
    """
    counts = {"rows": 0, "accepted": 0, "unfamiliar": 0, "audited": 0}

    def counted() -> Iterator[Results]:
        for results in map_ordered(partial(_score, bundle, alpha, id_prefix), batches, scheduler):
            counts["rows"] += len(results["id"])
            counts["accepted"] += int(results["accept"].sum())
            counts["unfamiliar"] += int(results["unfamiliar"].sum())
            counts["audited"] += int(results["audit"].sum())
            yield results

    write_results(output, counted())
    return counts
