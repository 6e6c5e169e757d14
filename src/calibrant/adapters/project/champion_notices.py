"""The standing problems of one champion, from its bundle and its last check."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.errors import listed
from ...engine.loop.records import Notice, RunRecord
from ...engine.monitor.automation import Automation, has_collapsed
from ...engine.online import stopped
from ...model.bundle.bundle import Bundle, is_incidental, out_of_reach
from ...model.promises.accepted_error import AcceptedError
from ...model.promises.base import State, percent
from ...model.promises.cascade import TotalError
from ..reports.bundles import describe_rate, online_results
from ..reports.checks import broken_promises, describe_harm, has_doubtful_labels
from ..reports.status import RECALIBRATE, REPRO, notice
from ..reports.trends import automation_now
from ..webhook import GUARD_RESUMED
from .state import Monitored, ProjectState

AFTER_A_TRIP = (
    "Check the model's inputs. If the change is real, label the rows that `calibrant sample` picks."
)

_MANY_HELD_BACK = 0.1
_OUT_OF_REACH = {
    "recall": ("min_recall", "every row is flagged or reviewed"),
    "precision": ("min_precision", "no row is flagged"),
}
_OTHERWISE = "in params.yaml, or fit on more labels or a better model."
_UNFIXED = "The data has shifted, and no new champion has fixed it."


@dataclass(frozen=True)
class ChampionNotices:
    """Iterating gives the notices, with one for each cause."""

    one: Monitored
    state: ProjectState
    incoming: str
    """Where labels go, in words."""
    is_trip_told: bool
    approval: str | None
    """The command that approves a waiting version of this base model, if one waits."""

    def __iter__(self) -> Iterator[Notice]:
        if (bundle := self.one.bundle) is None:
            text = f"Version {self._number} cannot be loaded, so its base model is not monitored."
            yield notice("failure", text, "Restore its files, or use `calibrant retire`.")
            return
        targets, harm = list(self._targets(bundle)), self._harm(bundle)
        over_time = None if harm else self._broken_over_time(bundle)
        if harm is None and (fall := self._fall):
            harm = self._collapse(fall, targets)
        elif harm:
            harm["text"] = f"{self._fall} {harm['text']}".lstrip()
        yield from filter(None, [harm, *targets, over_time])

    @property
    def _number(self) -> int:
        return self.one.model.champion.number

    @property
    def _automation(self) -> Automation | None:
        """On the last check's rows, unless the guard has resumed since."""
        if not (self.one.checks and self.one.is_active):
            return None
        found = automation_now(last := self.one.checks[-1], self._number)
        for event in self.state.guard_events(self.one.model.name)[-1:]:
            has_resumed = event.kind == GUARD_RESUMED and event.at > last["at"]
            if found and found["held_back"] and has_resumed:
                return None
        return found

    @property
    def _fall(self) -> str:
        if found := self._automation:
            now, usual = found["automated"], self.one.checks[-1]["usual_automated"]
            if has_collapsed(now, usual):
                return f"Automation has fallen from {usual:.0%} of rows to {now:.0%}."
        return ""

    @property
    def _until_it_resumes(self) -> str:
        return (
            "Check the model's inputs and the labels. If both are right, keep sending labels to "
            f"{self.incoming}, so that automation can recover. If it does not, retrain the model."
        )

    def _harm(self, bundle: Bundle) -> Notice | None:
        """The first that applies of a stop, an alert, a guard that holds, and a broken promise."""
        alert = self.one.standing_alert
        if (halted := stopped(bundle)) and not (alert and alert.get("cause") == "unnamed rows"):
            text = (
                f"Version {self._number} has stopped deciding rows under a promise that labels "
                f"showed to be broken: {halted[0]}"
            )
            if all(is_incidental(bundle, type(promise)) for promise in halted):
                text += " That affects `accept`, but not `action`."
            return notice("stopped", text, self._until_it_resumes)
        if alert:
            why = (alert.get("why") or _UNFIXED).removeprefix("The data has shifted. ")
            text = f"{describe_harm(alert)} {why} Alert of {alert['time']}."
            return notice("alert", text, self._step(alert, bundle), self.approval or RECALIBRATE)
        held = found["held_back"] if (found := self._automation) else 0
        if held >= _MANY_HELD_BACK and not self.is_trip_told:
            text = (
                f"The guard of version {self._number} holds back {held:.0%} of recent rows, since "
                "they are unlike those that it was fitted on."
            )
            return notice("guard", text, AFTER_A_TRIP)
        check = self.one.check_of_champion if self.one.is_active else None
        return self._broken(check) if check else None

    def _broken_over_time(self, bundle: Bundle) -> Notice | None:
        """Online recalibration promises a rate over all its labels, and not in the latest alone."""
        rates = [
            describe_rate(test)
            for test in online_results(bundle)
            if test.state == State.BROKEN and not is_incidental(bundle, type(test.promise))
        ]
        if not (rates and self.one.is_active):
            return None
        text = f"Since online recalibration began, {' and '.join(rates)}."
        step = f"Keep sending labels to {self.incoming}, so that the thresholds can adapt."
        return notice("broken promise", text, step)

    def _broken(self, check: RunRecord) -> Notice | None:
        """The loop raised no alert, but the page must not call this well."""
        step = f"Keep sending labels to {self.incoming}, so that the next check can tell."
        if check["champion"] != self._number and check.get("harm"):
            text = f"Version {self._number} is back, though the last check found it degraded."
            return notice("alert", f"{text} {describe_harm(check)}", step)
        if not broken_promises(check):
            return None
        outcome = "It has not called for a refit so far."
        if check["checked"] != self._number:
            outcome = f"Version {self._number} is an online update that should correct that."
        return notice("broken promise", f"{describe_harm(check)} {outcome}", step)

    def _collapse(self, fall: str, targets: list[Notice]) -> Notice:
        """A target that is out of reach is its cause, and otherwise the rows have become harder."""
        if targets:
            cause = targets.pop(0)
            step = cause["step"]
            if cause["command"] == REPRO:  # a laxer target would hide a fault upstream
                step = f"Check the inputs, and that each row has its own label. {step}"
            return notice("automation", f"{fall} {cause['text']}", step, cause["command"])
        if self.is_trip_told:
            return notice("automation", f"{fall} The guard holds rows back.", AFTER_A_TRIP)
        text = f"{fall} To keep its promises, version {self._number} decides fewer rows."
        if self.one.model.champion.updated_from:
            return notice("automation", text, self._until_it_resumes)
        step = (
            "Check the model's inputs. If the change is real, retrain the model, or relax the "
            "targets under `decisions` in params.yaml."
        )
        return notice("automation", text, step, REPRO)

    def _step(self, alert: RunRecord, bundle: Bundle) -> str:
        if alert.get("cause") == "unnamed rows":
            return "Have every caller and file give its model_version."
        if self.approval:
            return "Read why the new version waits."
        if has_doubtful_labels(alert):
            return (
                "Label a random sample of rows. If the labels are one already, set "
                "`monitor.labels: fair`. If some come sooner than others, set "
                "`monitor.mature_after`."
            )
        if alert["action"] == "refit":
            return (
                "No refit became the champion. If the gate refused one, `calibrant status` says "
                f"why. Send more labels to {self.incoming} for another, or retrain the model."
            )
        needed = alert.get("labels_needed")
        count = f"{needed:,} more" if needed else "more"
        how = (
            "at random"
            if bundle.schema.is_multilabel
            else "from a file of them by `calibrant sample FILE`"
        )
        inputs = "Check the model's inputs. " * (not alert.get("harm"))
        return (
            f"{inputs}Label {count} recent rows, chosen {how}, and send them to {self.incoming}, "
            "so that the loop can test the champion and refit it."
        )

    def _targets(self, bundle: Bundle) -> Iterator[Notice]:
        """The targets that it meets only trivially, as by accepting no row."""
        uses_accept = not is_incidental(bundle, AcceptedError)
        halted, subjects = stopped(bundle), dict[str, list[str]]()
        for promise in (one for one in out_of_reach(bundle) if one not in halted):
            if not isinstance(promise, AcceptedError):
                name = bundle.classes[getattr(promise, "column", 0)]
                subjects.setdefault(promise.name, []).append(name)
            elif uses_accept and bundle.escalation.is_steered:
                text = (
                    f"Version {self._number} accepts no row for now, since online recalibration "
                    f"finds no threshold that holds errors to {percent(promise.limit)}."
                )
                yield notice("out of reach", text, self._until_it_resumes)
            elif uses_accept:
                text = (
                    f"Version {self._number} accepts no row, since max_error of "
                    f"{percent(promise.limit)} is out of reach."
                )
                best = bundle.escalation.best_error_
                text += f" The lowest that its labels support is {best:.1%}." * (best < 1)
                step = f"Raise `decisions.max_error` {_OTHERWISE}"
                yield notice("out of reach", text, step, REPRO)
        for name, names in subjects.items():
            setting, result = _OUT_OF_REACH.get(name, (name, "it is met only trivially"))
            target = f"{setting} for {listed(names, 3)}"
            text = f"Version {self._number} cannot reach {target}, so {result}."
            yield notice("out of reach", text, f"Lower `decisions.{setting}` {_OTHERWISE}", REPRO)
        if bundle.cascade and not any(isinstance(one, TotalError) for one in bundle.promises):
            text = f"Version {self._number} cannot reach max_total_error, so nothing bounds it."
            step = f"Raise `decisions.max_total_error` {_OTHERWISE}"
            yield notice("out of reach", text, step, REPRO)
