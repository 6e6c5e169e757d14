"""Every setting that a Python call accepts changes its result. A new one fails until it is here."""

import json

import numpy as np
import pytest

import calibrant
from calibrant import ConfigError, InputError
from calibrant.engine.config.params import Params
from calibrant.engine.config.validation import FITTING

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

N, RANDOM = 2000, np.random.default_rng(0)
LOGITS, LABELS = calibrant.example_scores(N, 4)
FEATURES = RANDOM.normal(size=(N, 6))
USUAL = {"methods": ["temperature"], "score": "lac", "tune": False}
BIASED = {"scores": LOGITS + 12 * np.eye(4)[0], "methods": ["temperature", "dirichlet"]}
ODD = np.arange(N) % 2
BY_SITE = {"scores": LOGITS + 14 * ODD[:, None] * [1, 0, 0, 0], "segments": {"site": ODD}}
CLUSTERED = {"features": FEATURES}
BINARY = dict(zip(("scores", "labels"), calibrant.example_scores(N, 2), strict=True))
WEAK = {"alpha": 0.4}

FIT = {
    "seed": (1, {}),
    "split": ({"fit": 0.3}, {}),
    "folds": (2, BIASED),
    "methods": (["identity"], {}),
    "max_rows": (200, {}),
    "keep_prediction": (True, BIASED),
    "logits_only": (True, BY_SITE),
    "correct_segments": (False, BY_SITE),
    "score": ("aps", {}),
    "alpha": (0.3, {}),
    "energy": (True, {}),
    "entropy": (True, {}),
    "tune": (True, {"score": "raps"}),
    "goal": ("stratified", {"score": "auto", "tune": True}),
    "allow_empty": (False, WEAK),
    "randomized": (False, {"score": "aps"}),
    "per": ("class", {}),
    "costs": ({"miss": 9, "false_alarm": 1}, BINARY),
    "min_recall": (0.99, BINARY),
    "min_precision": (0.95, BINARY),
    "review_capacity": (0.05, {}),
    "max_total_error": (0.05, {"fallback": LABELS, "max_total_error": 0.1}),
    "max_error": (0.1, {}),
    "confidence": (0.6, {"max_error": 0.1}),
    "false_alarm_rate": (0.2, {}),
    "audit_rate": (0.1, {}),
    "guard": (True, {}),
    "clusters": (2, CLUSTERED),
    "algorithm": ("agglomerative", CLUSTERED),
    "dimensions": (2, CLUSTERED),
    "bins": (4, {}),
    "ood": ("noise.npz", {}),
}
"""For each setting, another value than its default, and the arguments with which that matters."""

DAYS = {"times": np.datetime64("today") - np.arange(N) % 100}
MONITOR = {
    "min_rows": (2 * N, {}),
    "false_alarm_rate": (1e-9, {}),
    "checks": (1, {}),
    "min_shift": (0.9, {}),
    "min_harm": (0.5, {}),
    "mature_after": ("50d", DAYS),
}
REFUSED = {"incoming": "logs", "retention": "9d", "overdue_after": "9d", "rows": 9}


def keys_of(*sections):
    return [key for section in sections for key in Params().model_dump()[section]]


def fitted(**arguments):
    """What a bundle does and what it reports, but not its record of the settings."""
    arguments = {"scores": LOGITS, "labels": LABELS} | USUAL | arguments
    bundle = calibrant.fit(**arguments)
    answer = bundle.predict(arguments["scores"], segments=arguments.get("segments"))
    columns = (answer.probabilities, answer.sets, answer.action, answer.unfamiliar, answer.audit)
    figures = {key: value for key, value in bundle.evaluation.items() if key != "bundle"}
    trials = bundle.evaluation["bundle"]["selection"]
    return (
        [np.asarray(one).tolist() for one in columns],
        json.dumps([figures, trials]),
        bundle.is_guarded,
    )


@pytest.mark.parametrize("key", ["seed", "split", *keys_of(*FITTING)])
def test_each_setting_of_a_fit(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("noise.npz", logits=RANDOM.normal(size=(200, 4)))
    value, arguments = FIT[key]
    assert fitted(**arguments | {key: value}) != fitted(**arguments)


def test_a_fit_is_the_same_if_no_setting_differs():
    assert fitted(**BIASED) == fitted(**BIASED)


def test_a_missing_file_of_out_of_distribution_rows_is_told():
    with pytest.raises(InputError, match=r"missing\.csv does not exist"):
        fitted(ood="missing.csv")


@pytest.mark.parametrize("key", sorted(set(keys_of("monitor")) - {"labels"}))
def test_each_setting_of_a_check(key):
    bundle = calibrant.fit(LOGITS, LABELS, **USUAL)

    def checked(**arguments):
        return calibrant.monitor(bundle, 1.5 * LOGITS + [4, 0, 0, 0], LABELS, **arguments).as_data()

    if key in REFUSED:
        with pytest.raises(ConfigError, match=f"'{key}' would have no effect"):
            checked(**{key: REFUSED[key]})
    else:
        value, arguments = MONITOR[key]
        assert checked(**arguments, **{key: value}) != checked(**arguments)
