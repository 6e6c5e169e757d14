"""One calibrator's turn in the pipeline: its fit, and its cross-validated predictions."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..calibrators import CALIBRATORS, Calibrator, Sample, make_calibrator
from ..calibrators.auto import Auto
from ..calibrators.selection import HeldOut, cross_validate
from ..config.params import Params
from ..core.errors import caution, collected_cautions
from ..core.files import read_json, replacing, write_json
from ..bundle.saving import load, save
from ..core.rows import Rows

_RECORD, _HELD_OUT = "trial.json", "held_out.npz"


@dataclass(frozen=True)
class Trial:
    """A method that was fitted and cross-validated, or the reason why it was skipped."""

    method: str
    skipped: str | None = None
    cautions: tuple[str, ...] = ()
    calibrator: Calibrator | None = None
    held_out: HeldOut | None = None

    def save(self, folder: Path) -> None:
        """Write it to a folder."""
        if self.calibrator and self.held_out:
            save(self.calibrator, folder)
            with replacing(folder / _HELD_OUT) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **vars(self.held_out))
        record = {"method": self.method, "skipped": self.skipped, "cautions": self.cautions}
        write_json(folder / _RECORD, record)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        record = read_json(folder / _RECORD)
        if record["skipped"]:
            return cls(record["method"], record["skipped"])
        with np.load(folder / _HELD_OUT, allow_pickle=False) as arrays:
            held_out = HeldOut(**arrays)
        return cls(record["method"], None, tuple(record["cautions"]), load(folder), held_out)


def run_trial(method: str, rows: Rows, params: Params) -> Trial:
    """Fit one of `fit.methods` on the fit rows, and cross-validate it."""
    inherited = {"seed": params.seed, "categorical": rows.schema.feature_kind == "leaves"}
    options = _inheriting(method, params.fit.methods[method] or {}, inherited)
    calibrator = make_calibrator(method, **options)
    with collected_cautions() as cautions:
        sample = Sample.of(rows.logits, rows.labels, rows.features, rows.weights).merged()
        if reason := calibrator.objection(sample):
            return Trial(method, reason)
        calibrator = calibrator.settled(sample)
        held_out = cross_validate(calibrator, sample, params.fit.folds, params.seed)
        calibrator.fit_sample(sample)
    return Trial(method, None, tuple(cautions), calibrator, held_out)


def _inheriting(method: str, options: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    """A method's options, with those of the project's that it takes and does not set itself."""
    if "+" in method:
        return {s: _inheriting(s, options.get(s) or {}, inherited) for s in method.split("+")}
    taken = CALIBRATORS[method]().get_params()
    return {name: value for name, value in inherited.items() if name in taken} | options


def choose(trials: Iterable[Trial], params: Params) -> Auto:
    """The `auto` calibrator that these trials amount to."""
    auto = Auto(
        methods=params.fit.methods,
        folds=params.fit.folds,
        seed=params.seed,
        **params.select.model_dump(),
    )
    candidates, held_out, cautions, skipped = {}, {}, {}, {}
    for trial in trials:
        name, calibrator = trial.method, trial.calibrator
        reason = auto.exclusion(name, calibrator) if calibrator else trial.skipped
        if calibrator and trial.held_out and not reason:
            candidates[name], held_out[name] = calibrator, trial.held_out
            cautions[name] = trial.cautions
        else:
            skipped[name] = str(reason)
    auto.choose(candidates, held_out, skipped)
    auto.cautions_ = list(dict.fromkeys(text for name in auto.members_ for text in cautions[name]))
    for text in auto.cautions_:
        caution(text)
    return auto
