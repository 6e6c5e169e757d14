"""Keeping a project's store and registry in step, whichever machine a command or a flow runs on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...core.errors import ConfigError, warn
from ...engine.config.params import Params
from ..registry.registry import Listing, Registry, open_registry
from ..store import local
from ..store.opening import is_shared, open_shared
from ..store.store import Store
from ..system.privacy import STORE_URL


@contextmanager
def locked_registry(
    params: Params, listing: Listing | None = None, by_hand: bool = False
) -> Iterator[Registry]:
    """The registry, with its lock held on every machine that shares the store.

    A change `by_hand` goes ahead while the store is down, since a rollback must not wait for it.
    """
    with ExitStack() as stack:
        try:
            if is_shared():
                database = open_shared(params.registry.name).database
                stack.enter_context(database.lock("registry"))
                database.check_fencing_token()
        except OSError as error:
            if not by_hand:
                raise
            warn(f"Other machines are not locked out of the registry meanwhile. {error}")
        yield stack.enter_context(open_registry(params, listing=listing))


def pair(registry: Registry, store: Store) -> None:
    """Record in the registry that this store has its rows, labels and checks."""
    registry.set_store(store.identity().identity, is_shared())


def mismatch(registry: Registry, store: Store | None) -> str | None:
    """Why a store is not the one with this registry's rows, labels and checks, if it is not.

    A flow that went on would undo rollbacks, hide drift among old rows, and lose late labels.
    """
    recorded, has_checks = registry.store(), bool(store and store.last_check())
    if store and recorded == store.identity().identity:
        return None
    if recorded is None and has_checks and is_shared():
        return (
            f"The store has checks of {registry.name}, but not of the one in this MLflow. Set "
            "MLFLOW_TRACKING_URI as it is for the other flows. If that registry is lost for good, "
            "run `calibrant migrate --afresh`."
        )
    if recorded is None and is_shared() and local.has_store() and not registry.versions():
        return f"This folder's {registry.name} has not been moved here. Run `calibrant migrate`."
    if recorded is None and (has_checks or next(registry.check_runs(), None) is None):
        return None
    if is_shared() and local.has_store():
        fix = "To move this folder's store there, run `calibrant migrate`"
    elif is_shared():
        fix = f"Check {STORE_URL}, or run `calibrant migrate` in the folder that has the store"
    else:
        fix = f"Set {STORE_URL} if the store is shared, or else restore {local.FOLDER}"
    return (
        f"{registry.name} has been monitored before, but this store lacks its rows, labels and "
        f"checks. {fix}. To go on without them, run `calibrant migrate --afresh`."
    )


def require_match(registry: Registry, store: Store) -> None:
    """Raise if there is a `mismatch`."""
    if problem := mismatch(registry, store):
        raise ConfigError(problem)
