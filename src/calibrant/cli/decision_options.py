"""The options that say what a bundle is to promise."""

from typing import Annotated, Any

import typer

from .options import parsed_costs, parsed_shares

Alphas = Annotated[
    list[float] | None, typer.Option("--alpha", help="The share of sets that may miss: 0.1.")
]
MaxError = Annotated[float | None, typer.Option(help="The most errors among accepted rows: 0.02.")]
Costs = Annotated[
    list[str] | None,
    typer.Option(help="What mistakes cost: miss=20,false_alarm=1,review=0.4, or TRUE:ACTION=COST."),
]
MinRecall = Annotated[
    list[str] | None,
    typer.Option(help="The share of positives to flag or review: 0.9, or CLASS=0.9."),
]
MinPrecision = Annotated[
    list[str] | None,
    typer.Option(help="The share of flagged rows to be right: 0.8, or CLASS=0.8."),
]
AuditRate = Annotated[
    float | None, typer.Option(help="The share of rows to mark `audit`, for labelling: 0.05.")
]


def decisions(
    max_error: float | None,
    costs: list[str] | None,
    recall: list[str] | None,
    precision: list[str] | None,
    audit_rate: float | None,
) -> dict[str, Any]:
    """The `decisions` section that some options give."""
    return {
        "max_error": max_error,
        "costs": parsed_costs(costs),
        "min_recall": parsed_shares("--min-recall", recall),
        "min_precision": parsed_shares("--min-precision", precision),
        "audit_rate": audit_rate,
    }
