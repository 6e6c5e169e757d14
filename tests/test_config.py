import pytest

from calibrant import ConfigError
from calibrant.config import Params, load_params
from tests.synthetic import ROOT


def test_the_shipped_params_are_the_defaults():
    own = {
        "data": True,
        "model": True,
        "registry": {"name", "switch", "share_code"},
        "recalibrate": {"steer"},
        "decisions": {"guard"},
        "monitor": {"retention"},
    }
    assert load_params(ROOT / "params.yaml").recalibrate.steer  # but not in older projects
    assert load_params(ROOT / "params.yaml").decisions.guard
    assert load_params(ROOT / "params.yaml").model_dump(exclude=own) == Params().model_dump(
        exclude=own
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conformall: {}", "Unknown key 'conformall'. Did you mean 'conformal'"),
        ("conformal: {alfa: 0.1}", "conformal: Unknown key 'alfa'. Did you mean 'alpha'"),
        ("conformal: {alpha: 10}", "conformal.alpha: It must be a number between 0 and 1.*got 10"),
        ("conformal: {alpha: '0.1'}", "conformal.alpha: It must be a number .*got '0.1'"),
        ("conformal: {score: rap}", "Did you mean 'raps'"),
        ("conformal: {per: country}", "data.segments"),
        ("data: {score_kind: logit}", "Did you mean 'logits'"),
        (
            "fit: {methods: {smrt: {}}}",
            "fit.methods: Unknown calibrator 'smrt'. Did you mean 'smart'",
        ),
        ("fit: {methods: {smart: {step: 1}}}", "Did you mean 'steps'"),
        ("fit: {methods: {}}", "fit.methods: .*at least 1"),
        ("fit: {methods: [smart]}", "one `name: {}` per line"),
        ("split: {fit: 0.8, conformal: 0.2}", "to leave test rows"),
        ("split: 3", "split: Expected keys and values"),
        ("plugins: [absent.py]", "absent.py is not a Python file"),
        ("seed: 1\nseed: 2", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_params(tmp_path / "params.yaml")


def test_numbers_are_read_as_dvc_reads_them(tmp_path):
    (tmp_path / "params.yaml").write_text("conformal: {alpha: 1e-3}\ndata: {classes: [no, yes]}")
    params = load_params(tmp_path / "params.yaml")
    assert (params.conformal.alpha, params.data.classes) == (0.001, ["no", "yes"])
