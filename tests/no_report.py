"""A pytest plugin for tests that run `calibrant fit` only to see how it reads its input."""

import pytest


@pytest.fixture
def no_report(monkeypatch):
    """Skip the report's plots and page, which take three quarters of a small fit's time."""
    monkeypatch.setattr("calibrant.adapters.reports.plots.calibration_plots", lambda _: {})
    monkeypatch.setattr("calibrant.api.one_step.calibration_page", lambda *_: "")
