"""The settings and the bundle that a command works with, inside a project or outside one."""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

from ..adapters.files.params import in_project, production_settings, project_params
from ..adapters.files.predictions.advice import advising
from ..adapters.files.predictions.model_versions import model_of_file, model_versions_in
from ..adapters.files.predictions.production import id_prefix, rows_for, where_present
from ..adapters.files.predictions.reader import stream_predictions
from ..adapters.system.console import with_progress
from ..adapters.system.packages import require_full_install
from ..api.functions import REGISTERED
from ..core.errors import ConfigError, InputError, counted, warn
from ..core.rows import MULTILABEL, Rows
from ..engine.config.data import DataSettings
from ..engine.config.multilabel import refuse_for_multilabel
from ..engine.config.params import Params
from ..engine.config.validation import checked_params
from ..engine.fit.splitting import BiasCheck
from ..model.bundle.bundle import Bundle, load_bundle
from .options import Output, Reading


def params_for(file: Path, reading: Reading, **sections: dict[str, Any]) -> Params:
    """The project's settings or the defaults, overridden by the options that were given."""
    params = project_params()
    values = params.model_dump(exclude={"model"})
    values["data"] = production_settings(params).model_dump() | reading | {"path": str(file)}
    for section, changes in sections.items():
        values[section] |= (given := {k: v for k, v in changes.items() if v is not None})
        if values["data"]["task"] == MULTILABEL:
            refuse_for_multilabel({section: filter(given.get, given)})
    merged = checked_params(values, "option")
    if not in_project():
        return merged
    present = where_present(file, merged.data).model_dump() | reading
    if "decisions" in sections:  # a fit needs them all
        present["cost_columns"] = merged.data.cost_columns
    return merged.model_copy(update={"data": DataSettings(**present)})


def find_bundle(model: str | None, params: Params, name: str | None) -> Bundle | None:
    """The bundle that `--model` names, or else the champion of the base model with this name."""
    if model is not None and not model.startswith(REGISTERED):
        (bundle := load_bundle(model)).contract.check_model(name)
        return bundle
    if model is None and not in_project():
        return None
    require_full_install(model or "Without --model, this applies the project's champion, which")
    from ..adapters.registry.lookup import registered_bundle

    return registered_bundle(model, params, name)


def require_bundle(model: str | None, params: Params, name: str | None) -> Bundle:
    """As `find_bundle`, but raise if there is none."""
    if (bundle := find_bundle(model, params, name)) is None:
        raise ConfigError(
            "There is no champion here. Give --model, with a models:/ URI or the folder that "
            "`calibrant fit` wrote."
        )
    return bundle


def base_model_of(params: Params) -> str | None:
    """The base model that the options or the command's file name."""
    try:
        model_versions_in(path := Path(params.data.path), params.data)
    except InputError:  # it may still be readable as the bundle's fit was
        return params.data.model_version
    return model_of_file(path, params.data)


def bundle_to_evaluate(model: str | None, params: Params) -> Bundle | None:
    """The project's champion is left out, with a warning, if the scores are another model's."""
    if model is not None:
        return find_bundle(model, params, base_model_of(params))
    path = Path(params.data.path)
    try:
        if champion := find_bundle(None, params, base_model_of(params)):
            next(rows_for(champion.contract, path, params.data))
    except InputError as error:
        # A file that cannot be read at all is still an error.
        with advising_on(path, params.data):
            next(stream_predictions(path, params.data, answers_ok=True))
        warn(f"The project's champion was not applied. {error}")
        return None
    return champion


def advising_on(path: Path, data: DataSettings) -> AbstractContextManager[None]:
    """If the file cannot be read, suggest this command with options that would read it."""
    return advising(path, data, ["calibrant", *sys.argv[1:]])


def read(params: Params, out: Output, **how: Any) -> Iterator[Rows]:
    """Stream the command's file, with a progress bar."""
    path = Path(params.data.path)
    batches = stream_predictions(path, params.data, tell=out.tell, **how)
    return with_progress(batches, f"Reading {path.name}")


def read_for(
    bundle: Bundle,
    params: Params,
    out: Output,
    unused: Collection[str] = (),
    needs_labels: bool = False,
    watched: Collection[str] = ("features",),
) -> Iterator[Rows]:
    """Stream the file as a bundle needs it. The `unused` columns of its fit are not required.

    Those that are `watched` for drift are read too, if the file has them.
    """
    path, also = Path(params.data.path), watched if bundle.baseline else ()
    return with_progress(
        rows_for(bundle.contract, path, params.data, unused, needs_labels, out.tell, also=also),
        f"Reading {path.name}",
    )


def with_id_prefix(
    bundle: Bundle, batches: Iterator[Rows], params: Params
) -> tuple[Iterator[Rows], str]:
    """The same batches, and the prefix that their ids get when the audit sample is drawn."""
    if bundle.audit_share is None:
        return batches, ""
    first = next(batches)
    prefix = id_prefix(bundle.contract, Path(params.data.path), params.data, first)
    return chain([first], batches), prefix


class LabelledBatches:
    """Yields the labelled rows and counts the rest. Afterwards it knows of any `bias` in them."""

    def __init__(self, batches: Iterable[Rows], source: Path) -> None:
        self._batches, self._source = batches, source
        self.unlabelled = 0
        self.bias: str | None = None

    def __iter__(self) -> Iterator[Rows]:
        found, check = False, BiasCheck()
        for batch in self._batches:
            labelled, self.schema = batch.labelled(), batch.schema
            self.unlabelled += len(batch) - len(labelled)
            check.add(batch)
            if len(labelled):
                found = True
                yield labelled
        if not found:
            raise InputError(
                f"{self._source} has no labelled rows. Name their column with --label."
            )
        if self.unlabelled:
            warn(f"Left out {counted(self.unlabelled, 'row')} of {self._source} with no label.")
        self.bias = check.finish()
