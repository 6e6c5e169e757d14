"""The options that commands share, their parsing, and the printing of results."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from ..adapters.system.console import remark, say
from ..core.errors import ConfigError
from ..engine.config.data import DataSettings
from ..model.promises.costs import parse_cost

Command = Callable[..., None]
Reading = dict[str, Any]
"""The `data` settings that were given as options."""

File = Annotated[Path, typer.Argument(help="A predictions file, or a folder of Parquet files.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ResultFile = Annotated[
    Path, typer.Option("--output", "-o", help="A .csv, .parquet or .jsonl file.")
]
Sample = Annotated[
    Path | None, typer.Option(help="What `calibrant sample` wrote for the file, with labels added.")
]
Guarding = Annotated[
    bool | None, typer.Option(help="Stop accepting while rows drift. Projects set decisions.guard.")
]
Model = Annotated[
    str | None,
    typer.Option(help="A bundle's folder or a models:/ URI. In a project, the champion."),
]
Alphas = Annotated[
    list[float] | None, typer.Option("--alpha", help="The share of sets that may miss: 0.1.")
]
MaxError = Annotated[float | None, typer.Option(help="The most errors among accepted rows: 0.02.")]
Costs = Annotated[
    list[str] | None,
    typer.Option(
        help="What mistakes cost: miss=20,false_alarm=1,review=0.4, or TRUE:ACTION=COST. "
        "A cost may be a column, as in 0.3*amount."
    ),
]
ReviewCapacity = Annotated[
    float | None, typer.Option(help="The largest share of rows to review: 0.05.")
]
MaxTotalError = Annotated[
    float | None, typer.Option(help="The most errors of a cascade with --fallback: 0.2.")
]
MinRecall = Annotated[
    list[str] | None,
    typer.Option(help="The share of positives to flag or review: 0.9, or CLASS=0.9."),
]
MinPrecision = Annotated[
    list[str] | None,
    typer.Option(help="The share of flagged rows to be right: 0.8, or CLASS=0.8."),
]
Labelling = Annotated[
    str | None,
    typer.Option(help="How rows got labels: fair, by_score or audit. By default it is checked."),
]
MatureAfter = Annotated[
    str | None, typer.Option(help="How long until a label is complete, by --time: 60d.")
]
AuditRate = Annotated[
    float | None, typer.Option(help="The share of rows to mark `audit`, for labelling: 0.05.")
]


def with_reading_options(command: Command) -> Command:
    """Give a command an option for each `data` setting, gathered into its `reading` argument."""
    names = [name for name in DataSettings.model_fields if name not in ("path", "cost_columns")]

    @functools.wraps(command)
    def with_reading(**arguments: Any) -> None:
        given = {name: _parse_option(name, arguments.pop(name)) for name in names}
        command(reading={k: v for k, v in given.items() if v is not None}, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
    parameters = [*own, *map(_parameter, names)]
    with_reading.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_reading.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_reading


def _option_type(name: str) -> type:
    schema = DataSettings.model_fields[name].annotation
    kinds = [get_origin(kind) or kind for kind in (schema, *getattr(schema, "__args__", ()))]
    return next((kind for kind in (dict, list, bool, int) if kind in kinds), str)


def _parameter(name: str) -> inspect.Parameter:
    kind, text = _option_type(name), DataSettings.model_fields[name].description
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=text,
        metavar="OLD=NEW" if kind is dict else "A,B,..." if kind is list else None,
        rich_help_panel="Reading the file",
    )
    taken = list[str] if kind in (dict, list) else kind
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[taken | None, option],
    )


def _parse_option(name: str, value: Any) -> Any:
    """A list is one option with commas, or the option repeated when its items hold commas."""
    if not value or _option_type(name) not in (dict, list):
        return None if value in ([], ()) else value
    if _option_type(name) is list:
        return [item.strip() for item in value[0].split(",")] if len(value) == 1 else list(value)
    if len(value) == 1 and all("=" in part for part in value[0].split(",")):
        value = value[0].split(",")
    if bad := [item for item in value if "=" not in item]:
        raise ConfigError(f"--{name.replace('_', '-')} takes OLD=NEW, but got {bad[0]!r}.")
    return dict(map(_split_rename, value))


def _split_rename(item: str) -> tuple[str, str]:
    """Split at the middle `=`, so that both sides may hold one, as in `<=50K.=<=50K`."""
    equals = [place for place, character in enumerate(item) if character == "="]
    middle = equals[len(equals) // 2]
    return item[:middle], item[middle + 1 :]


def decision_settings(
    max_error: float | None,
    costs: list[str] | None,
    recall: list[str] | None,
    precision: list[str] | None,
    audit_rate: float | None,
    guard: bool | None,
    review_capacity: float | None,
    max_total_error: float | None,
) -> dict[str, Any]:
    """The `decisions` section of the settings, from its options."""
    return {
        "max_error": max_error,
        "costs": _parse_costs(costs),
        "min_recall": _parse_shares("--min-recall", recall),
        "min_precision": _parse_shares("--min-precision", precision),
        "audit_rate": audit_rate,
        "guard": guard,
        "review_capacity": review_capacity,
        "max_total_error": max_total_error,
    }


def _parse_shares(option: str, values: list[str] | None) -> float | dict[str, float] | None:
    """One share, or `CLASS=SHARE` for each of some classes.

    >>> _parse_shares("--min-recall", ["0.9"]), _parse_shares("--min-recall", ["a=0.9,b=0.8"])
    (0.9, {'a': 0.9, 'b': 0.8})
    """
    if values and len(values) == 1 and "=" not in values[0]:
        return _number(option, values[0], "0.9, or CLASS=0.9")
    pairs = _pairs(values or []).items()
    return {name: _number(option, share, "CLASS=0.9") for name, share in pairs} or None


def _parse_costs(values: list[str] | None) -> dict[str, Any] | None:
    """Costs by their names, or as `TRUE:ACTION=COST` for each mistake.

    >>> _parse_costs(["cat:dog=5,review=0.4"])
    {'cat': {'dog': 5.0}, 'review': 0.4}
    """
    costs: dict[str, Any] = {}
    for name, text in _pairs(values or []).items():
        if not (name and (parsed := parse_cost(text))):
            raise ConfigError(
                "--costs takes miss=20,false_alarm=1 or TRUE:ACTION=0.3*amount, but "
                f"{text!r} is not a number, a column or their product, with a name before it."
            )
        cost = text if parsed.column else parsed.factor
        truth, is_mistake, action = name.partition(":")
        costs[truth] = {**costs.get(truth, {}), action: cost} if is_mistake else cost
    return costs or None


def _pairs(values: list[str]) -> dict[str, str]:
    items = values[0].split(",") if len(values) == 1 else values
    return {
        name.strip(): value.strip() for name, _, value in (one.rpartition("=") for one in items)
    }


def _number(option: str, text: str, example: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ConfigError(f"{option} takes {example}, but {text!r} is not a number.") from None


def show(as_json: bool, data: Any, lines: Iterable[str]) -> None:
    """Print a result as JSON or as text."""
    say(*([json.dumps(data, indent=2, allow_nan=False)] if as_json else lines))


@dataclass
class Output:
    """Prints a command's result, and how it read its file: on stderr, or as a key of the JSON."""

    as_json: bool
    read: str | None = None

    def tell(self, line: str) -> None:
        """Record the line that says how a file is read, after those of any other files."""
        self.read = f"{self.read}\n{line}" if self.read else line
        if not self.as_json:
            remark(line)

    def show(self, data: Mapping[str, Any], lines: Iterable[str]) -> None:
        """Print the result."""
        show(self.as_json, {**data, "read": self.read}, lines)
