"""What each method's name means, for wherever one is shown."""

import re
from collections.abc import Iterable

METHODS = {
    "identity": "the model's own probabilities, unchanged",
    "temperature": "temperature scaling, which divides all logits by one number",
    "margin": "a temperature that varies with the gap between the top two logits",
    "smart": "a small network that picks a temperature from the gap between the top two logits",
    "pts": "parameterised temperature scaling, a small network that picks each row's temperature",
    "platt": "Platt scaling, a logistic regression on the log-odds",
    "quadratic": "Platt scaling with a squared term",
    "beta": "beta calibration, a logistic regression on log p and log(1 - p)",
    "classwise": "a temperature for each class",
    "vector": "vector scaling, a scale and a bias for each class",
    "dirichlet": "Dirichlet calibration, a regularised linear map of the log-probabilities",
    "structured": "a shared linear map of the logits, with shrunk corrections per class or label",
    "isotonic": "isotonic regression, a rising curve from score to observed rate",
    "histogram": "histogram binning, the observed rate in each bin of scores",
    "spline": "a smooth curve from score to observed rate",
    "floor": "a small probability added to every class, so that none is zero",
    "clustered": "a calibrator for each cluster of the features",
    "boosted": "boosted trees on the features, which correct a global calibrator",
}
SCORES = {
    "LAC": "least ambiguous classifier: the classes above one probability",
    "APS": "adaptive prediction sets: the top classes, until their total reaches a threshold",
    "RAPS": "regularised APS, which penalises long sets",
    "SAPS": "sorted APS, which uses only the top probability and the ranks",
}
METRICS = (
    "ECE (expected calibration error) is the mean gap between confidence and accuracy. NLL (log "
    "loss) and the Brier score also reward sharper probabilities. Lower is better for all three."
)


def explained(texts: Iterable[str], terms: dict[str, str] = METHODS) -> dict[str, str]:
    """The terms that occur in some texts, with their meanings, in that order.

    >>> list(explained(["75% dirichlet+margin, 25% my_own, corrected by platt"]))
    ['dirichlet', 'margin']
    """
    words = (w for one in texts for w in re.findall(r"\w+", one.partition(", corrected by")[0]))
    return {word: terms[word] for word in words if word in terms}
