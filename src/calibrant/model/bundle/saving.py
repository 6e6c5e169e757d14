"""Saving and loading fitted objects as JSON and arrays, never pickle. See docs/formats.md."""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import InputError, warn
from ...core.estimator import Estimator
from ...core.inputs.plausibility import FeatureProfile
from ...core.numerics import Array
from ...core.persistence import StoredFormat, read_json, write_bytes, write_json
from ...core.rows import Reading, Schema
from ..audit_sample import AuditShare
from ..baseline import Baseline, DriftScore, Gaussians, Regime
from ..calibrators import CALIBRATORS
from ..calibrators.base import Calibrator
from ..calibrators.boosted import Subgroups
from ..calibrators.linear import Scale
from ..calibrators.multilabel import MultilabelScaling
from ..calibrators.names import Chain
from ..calibrators.segments import SegmentCorrection
from ..calibrators.trees import Cut, Forest
from ..clustering import Clustering, Scaling
from ..promises import PROMISES
from ..promises.controller import ControllerState
from ..promises.multilabel import MULTILABEL_PROMISES
from .online_state import OnlineState, ServedRows

MANIFEST = "calibrant.json"
_REGISTERED: dict[str, type] = {}


def register_stored(name: str, kind: type) -> None:
    """Let a class that imports this module be saved and loaded under a name."""
    _REGISTERED[name] = kind


def _types() -> dict[str, type]:
    """Every class that a file may name. Nothing else is ever constructed."""
    parts: tuple[type[Estimator], ...] = (
        Chain,
        Scale,
        Clustering,
        SegmentCorrection,
        Subgroups,
        AuditShare,
        Baseline,
        MultilabelScaling,
        *(kind.rule_type for kind in (*PROMISES, *MULTILABEL_PROMISES)),
    )
    records = {**_REGISTERED, "schema": Schema, "input reading": Reading}
    records |= {"steering": OnlineState, "account": ControllerState, "record": ServedRows}
    records |= {"forest": Forest, "cut": Cut, "scaling": Scaling, "profile": FeatureProfile}
    records |= {"regime": Regime, "drift score": DriftScore, "gaussians": Gaussians}
    return {**records, **{part.name: part for part in parts}, **CALIBRATORS}


def save(fitted: Any, path: str | os.PathLike[str]) -> None:
    """Save a calibrator, a set predictor or a bundle in a folder.

    Replacing the manifest is the one step that changes what `load` sees, so an interrupted save
    leaves the earlier contents whole. Other files in the folder are left alone.

    Args:
        fitted: A bundle, or any of Calibrant's estimators once it is fitted.
        path: The folder, which is made if need be.

    Example:
        >>> import calibrant
        >>> fitted = calibrant.make_calibrator("temperature").fit(*calibrant.example_scores())
        >>> calibrant.save(fitted, "calibrator")
        >>> calibrant.load("calibrator").predict([[0.0, 9.0, 0.0]])
        array([1])
    """
    folder, arrays = Path(path), dict[str, Array]()
    if isinstance(fitted, Estimator):
        fitted.check_fitted()
    elif not isinstance(fitted, tuple(_REGISTERED.values())):
        raise InputError(f"Cannot save a {type(fitted).__name__}: give a fitted Calibrant object.")
    if folder.is_file():
        raise InputError(f"{folder} is a file, and Calibrant saves to a folder. Name another.")
    content, packed = _encode(fitted, arrays), io.BytesIO()
    np.savez(packed, allow_pickle=False, **arrays)
    checksum = _checksum(content, packed.getvalue())
    write_bytes(arrays_file := _arrays_file(folder, checksum), packed.getvalue())
    manifest = {"format_version": BUNDLE_FORMAT.version, "checksum": checksum, "content": content}
    write_json(folder / MANIFEST, manifest)
    for stale in set(folder.glob(f"arrays-{'[0-9a-f]' * 12}.npz")) - {arrays_file}:
        stale.unlink()


def load(path: str | os.PathLike[str]) -> Any:
    """Load the folder that `save` wrote. It needs NumPy alone."""
    folder = Path(path)
    manifest = _read_manifest(folder)
    arrays_file = _arrays_file(folder, manifest["checksum"])
    packed = arrays_file.read_bytes() if arrays_file.is_file() else b""
    if _checksum(manifest.get("content"), packed) != manifest["checksum"]:
        raise InputError(
            f"{folder} is damaged: {MANIFEST} and {arrays_file.name} do not match their checksum. "
            "Restore the folder, or fit again."
        )
    content = BUNDLE_FORMAT.upgraded(manifest["content"], manifest["format_version"], folder)
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
        try:
            return _decode(content, arrays)
        except TypeError as error:
            raise InputError(
                f"{folder} has a setting that this Calibrant lacks: {error}"
            ) from error


def content_hash(path: Path) -> str:
    """A hash that is equal for two folders exactly when they hold the same thing."""
    return str(_read_manifest(path)["checksum"])


def _objects(content: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Every stored object of one type, however deep."""
    if isinstance(content, dict):
        if content.get("type") == kind and "learned" in content:
            yield content
        content = list(content.values())
    for item in content if isinstance(content, list) else ():
        yield from _objects(item, kind)


def _add_row_counts(content: Any) -> Any:
    """Version 2 records the rows behind each threshold. A group's were not kept, so stay None."""
    for sets in _objects(content, "conformal"):
        levels = sets["learned"].get("group_thresholds_", [])
        groups = dict.fromkeys(name for level in levels for name in level["mapping"])
        sets["learned"]["group_rows_"] = {"mapping": groups}
    for bundle in _objects(content, "bundle"):
        parts = bundle["settings"]
        parts["novelty"]["learned"]["rows_"] = parts["sets"]["learned"].get("rows_", 0)
    return content


def _keep_masks(content: Any) -> Any:
    """In version 1, a log-probability of -inf ruled its class out."""
    for schema in _objects(content, "schema"):
        if schema["settings"]["scores"] == "log_probabilities":
            settings = {"settings": {"mapping": {"masks": True}}}
            schema["settings"]["reading"] = {
                "type": "input reading",
                "settings": settings,
                "learned": {},
            }
    return content


BUNDLE_FORMAT = StoredFormat([lambda content: _keep_masks(_add_row_counts(content)), dict])
"""Version 3 may have a baseline, classes that the model lacks, amounts, a cascade, or be
multi-label."""


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise InputError(f"{folder} does not exist. Name a folder that Calibrant saved.")
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a folder that Calibrant saved: it has no {MANIFEST}.")
    manifest = read_json(folder / MANIFEST)
    if isinstance(manifest, dict) and "format_version" in manifest:
        BUNDLE_FORMAT.check(manifest["format_version"], folder)
        if isinstance(manifest.get("checksum"), str) and manifest["checksum"].isalnum():
            return manifest
    raise InputError(f"{folder / MANIFEST} is damaged. Restore the folder, or fit again.")


def _arrays_file(folder: Path, checksum: str) -> Path:
    return folder / f"arrays-{checksum[:12]}.npz"


def _checksum(content: Any, packed: bytes) -> str:
    return hashlib.sha256(json.dumps(content).encode() + packed).hexdigest()


def _attributes(record: Any) -> dict[str, str]:
    """A dataclass's field names, by the keys that they are stored under.

    The key is the name, unless the field is declared with `metadata={"stored_as": key}`, which
    lets code rename a field without changing the format.
    """
    return {item.metadata.get("stored_as", item.name): item.name for item in fields(record)}


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    """JSON for a value. Whatever JSON lacks becomes an object whose keys say what it is."""
    match value:
        case np.generic():
            return _encode(value.item(), arrays)
        case float() if not math.isfinite(value):
            return {"number": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            arrays[key := f"a{len(arrays)}"] = value
            return {"array": key}
        case list():
            return [_encode(item, arrays) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), arrays)}
        case set() | frozenset():
            return {"set": _encode(sorted(value, key=repr), arrays)}
        case dict():
            if hasattr(value, "__missing__"):
                warn(
                    f"A {type(value).__name__} is saved as a plain dict, so after loading it has "
                    "no default for a new key. Read it with .get(key, default)."
                )
            if all(isinstance(key, str) for key in value):
                return {"mapping": _encode_each(value, arrays)}
            return {"pairs": _encode([list(pair) for pair in value.items()], arrays)}
    name = next((name for name, kind in _types().items() if type(value) is kind), None)
    if name is None:
        advice = " Pass its class to register_calibrator." * isinstance(value, Calibrator)
        raise InputError(f"Cannot save a {type(value).__name__}.{advice}")
    settings = {key: getattr(value, attribute) for key, attribute in _attributes(value).items()}
    for item in fields(value):  # so that what an earlier format stored keeps its checksum
        if item.metadata.get("omit_none") and settings[item.name] is None:
            del settings[item.name]
    learned = {}
    if isinstance(value, Estimator):
        value.check_unchanged()
        learned = value.learned()
    return {
        "type": name,
        "settings": _encode_each(settings, arrays),
        "learned": _encode_each(learned, arrays),
    }


def _encode_each(values: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Any]:
    return {str(key): _encode(value, arrays) for key, value in values.items()}


def _decode(value: Any, arrays: Any) -> Any:
    match value:
        case list():
            return [_decode(item, arrays) for item in value]
        case {"number": text}:
            return float(text)
        case {"array": key}:
            return arrays[key]
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"set": items}:
            return set(_decode(items, arrays))
        case {"pairs": pairs}:
            return dict(_decode(pairs, arrays))
        case {"mapping": items}:
            return {key: _decode(item, arrays) for key, item in items.items()}
        case {"type": name, "settings": settings, "learned": learned}:
            if name not in _types():
                raise InputError(
                    f"This was saved with a calibrator named {name!r}, which is not registered. "
                    "Import the module that defines it first, or run the command in a project "
                    "that lists it under `plugins`."
                )
            kind = _types()[name]
            attributes = _attributes(kind)
            made = kind(**{attributes.get(k, k): _decode(v, arrays) for k, v in settings.items()})
            vars(made).update(_decode({"mapping": learned}, arrays))
            return made
    return value
