"""One scheduled run: it takes in production's files, and looks after each live base model."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from ...core.durations import seconds_in
from ...core.errors import CalibrantError, ConfigError
from ...engine.config.params import Params
from ...engine.loop.records import RunRecord
from ...engine.loop.step import Action
from ...engine.monitor.comparison import WITHOUT_GUARD, Comparison, compare
from ..dvc import StageError, push
from ..registry.registry import Listing
from ..reports.checks import describe_check
from ..store.opening import project_store
from ..system.console import say
from ..webhook import Webhook, posted
from .fingerprints import WINDOWS, model_id
from .intake import Intake
from .model_watch import ModelWatch
from .notices import UNMATCHED_ADVICE, are_many_unmatched, notices_to_post, where_rows_arrive
from .pages import MONITOR_PAGE, refresh_pages, showing_failure
from .pruning import drop_rows
from .sharing import locked_registry, pair, require_match
from .state import ProjectState


def has_champion(params: Params) -> bool:
    """Whether the registry has a champion for the project's present base model.

    Any champion counts if the registry is shared, so that no checkout's flow adds a base model.

    Args:
        params: The settings. It reads `registry.name` and `model`.

    Example:
        >>> from calibrant.config import load_params
        >>> from calibrant.pipeline.watching import has_champion
        >>> has_champion(load_params())  # doctest: +SKIP
        True
    """
    with showing_failure(params), locked_registry(params) as registry:
        require_match(registry, project_store(params.registry.name))
        if (default := registry.champion()) is None:
            return False
        if registry.is_shared or default.model == (here := model_id(params)):
            return True
        return here in registry.base_models().by_key


class Watch:
    """One run's view of the champions and of production. Nothing counts as done until `finish`.

    A flow's own steps are for the base model that its checkout names, or else for the default.
    `finish` does the same for every other live one, and refits those from their stored scores.

    Args:
        params: The project's settings. The registry must have a champion.

    Example:
        >>> from calibrant.config import load_params
        >>> from calibrant.pipeline.watching import Action, Watch
        >>> from flows.calibrate import calibrate  # doctest: +SKIP
        >>> watch = Watch(load_params())  # doctest: +SKIP
        >>> with watch.alerting_on_failure():  # doctest: +SKIP
        ...     watch.take_in()
        ...     if watch.check() is Action.REFIT:
        ...         watch.write_window()
        ...         calibrate()
        ...     alert = watch.finish()
    """

    def __init__(self, params: Params) -> None:
        self._params, self._lines, self._faults = params, list[str](), list[str]()
        with showing_failure(params):
            self._store = project_store(params.registry.name)
            with locked_registry(params, listing := Listing()) as registry:
                require_match(registry, self._store)
                self._is_paired = registry.store() is not None
                models = registry.base_models()
        if models.default is None:
            problem = (
                f"{params.registry.name} has no champion, so there is nothing to monitor. See "
                "`calibrant status`, and approve a version with `calibrant promote`."
            )
            Webhook.of(params).post("approval", [problem])
            raise posted(ConfigError(problem))
        here, self._has_window, self._listing = model_id(params), False, listing
        self._versions = {number: one.bundle for number, one in models.versions.items()}
        self._all = [
            ModelWatch(model, models, registry, self._store, params, model.key == here)
            for model in models.by_key.values()
        ]
        with showing_failure(params):
            self._live = [one for one in self._all if not one.model.is_retired and self._loads(one)]
        self._all = [one for one in self._all if one.model.is_retired or one in self._live]
        self._own = next((watch for watch in self._live if watch.is_checked_out), self._live[0])
        self._actions = dict[ModelWatch, Action]()

    def take_in(self) -> None:
        """Read the incoming folder's new files, and what services have logged to a shared store."""
        folder, models = self._params.monitor.incoming, [one.as_recipient() for one in self._all]
        intake, webhook = (
            Intake(Path(folder), self._store, models, self._versions),
            Webhook.of(self._params),
        )
        try:
            intake.run()
        finally:  # a file is set aside just once, so this is the only chance to say so
            self._tell(*intake.summary(), *intake.refused)
            if intake.refused:
                webhook.post("rejected file", intake.refused)
        if not self._is_paired and self._store.last_batch():
            with locked_registry(self._params) as registry:
                pair(registry, self._store)
        if are_many_unmatched(intake.unmatched, intake.labels):
            counts = f"{intake.unmatched:,} of {intake.labels:,} new labels match no row."
            self._tell(text := f"{counts} {UNMATCHED_ADVICE}")
            webhook.post("unmatched labels", [text])
        if retention := self._params.monitor.retention:
            dropped = drop_rows(self._store, Path(folder), time.time() - seconds_in(retention))
            self._tell(
                *[f"Dropped {dropped:,} rows that came over {retention} ago."] * bool(dropped)
            )

    def check(self) -> Action:
        """Compare each base model's recent rows with its reference, and say what the flow is to do.

        It is `REFIT` only if this checkout's stages are to make the refit.
        """
        for watch in self._live:
            if self._faults and watch.has_unnamed_rows():
                watch.tell("Its check waits, since rows that name no base model cannot be tested.")
            else:
                self._actions[watch] = watch.check([one for one in self._live if one is not watch])
        if not any(watch.lines for watch in self._live):
            self._tell(f"There are no new rows in {where_rows_arrive(self._params)}.")
        action = self._actions.get(self._own, Action.WAIT)
        return Action.KEEP if action is Action.REFIT and not self._own.uses_stages else action

    def write_window(self) -> None:
        """Put the recent labelled rows where `extract` finds them, and under DVC."""
        if not self._own.is_checked_out:
            raise ConfigError("This checkout's base model is not live, so it has no window.")
        self._own.write_window()
        self._has_window = True

    def offer_for_new_mix(self) -> None:
        """If only the class priors have moved, register a challenger that is corrected for that."""
        self._own.offer_for_new_mix()

    @contextmanager
    def alerting_on_failure(self) -> Iterator[None]:
        """Post any error as an alert. The rows stay unchecked, so the next run tries again."""
        with showing_failure(self._params, chain(self._lines, *(one.lines for one in self._live))):
            yield

    def finish(self) -> str | None:
        """Steer, record the checks, and post any alert. Returns the alerts, while they stand."""
        if self._live[1:] and not self._faults and any(watch.lines for watch in self._actions):
            self._store.set_comparisons(list(self._comparisons()))
        records = {}
        for watch, action in self._actions.items():
            if action is Action.REFIT and not watch.uses_stages:
                watch.refit_from_store()
            elif action is Action.ALERT and watch is not self._own:
                watch.offer_for_new_mix()
            if record := watch.conclude(self._lines, self._listing):
                records[watch.model.name] = record
        if self._has_window:
            self._push()
        self._store.set_identity(settings=self._params.monitor.model_dump())
        self._store.set_run_state(finished=time.time(), failure=None)
        refresh_pages(state := ProjectState.read(self._params, listing=self._listing), create=True)
        for notice in notices_to_post(state):
            Webhook.of(self._params).post(notice["kind"], [f"{notice['text']} {notice['step']}"])
        for record in records.values():
            with locked_registry(self._params) as registry:
                page = MONITOR_PAGE.read_text(encoding="utf-8")
                registry.log_check(describe_check(record), record, page)
        return " ".join([*self._faults, *self._alerts(state, records)]) or None

    def _push(self) -> None:
        """So that another clone can pull the window, and what the stages made of it."""
        try:
            push(f"{WINDOWS}.dvc", "dvc.yaml")
        except StageError as error:
            self._tell(text := f"The refit's files were not pushed, so run `dvc push`. {error}")
            Webhook.of(self._params).post("failure", [text])

    def _alerts(self, state: ProjectState, records: Mapping[str, RunRecord]) -> Iterator[str]:
        for name, check in (state.standing_alerts() | dict(records)).items():
            about = f"[{name}] " * (len(self._live) > 1)
            if name not in records:
                yield f"{about}The alert of {check['time']} still stands."
            elif check["alert"]:
                yield f"{about}{check['why']} See {MONITOR_PAGE}."

    def _loads(self, watch: ModelWatch) -> bool:
        """A bundle that cannot be loaded fails the run only if it is the default's."""
        try:
            return watch.bundle is not None
        except (CalibrantError, OSError) as error:
            if watch is self._all[0]:
                raise
            self._tell(text := f"{watch.model.name} is not monitored. Fix or retire it: {error}")
            Webhook.of(self._params).post("failure", [text])
            self._faults.append(text)
            return False

    def _comparisons(self) -> Iterator[Comparison]:
        """Each other live model against the default, on the latest rows that it shares."""
        default, *others = self._live
        for other in others:
            rows, remarks = other.decision.findings.rows_to_compare()
            if rows is None or not (theirs := default.answers_to(rows.ids)):
                continue
            if own := other.answers_to(rows.ids):
                bundles = default.bundle, other.bundle
                costs = [one.actions and one.actions.costs for one in bundles]
                remarks += (WITHOUT_GUARD,) * any(one.is_guarded for one in bundles)
                answers = {default.model.name: theirs, other.model.name: own}
                if found := compare(
                    rows, answers, (costs[0] or None) == (costs[1] or None), remarks
                ):
                    yield found

    def _tell(self, *lines: str) -> None:
        if lines:
            self._lines += lines
            say(*lines)
