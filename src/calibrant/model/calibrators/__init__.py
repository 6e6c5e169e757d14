"""Calibrators: maps from a model's logits to calibrated probabilities.

To add one, write its class, with `transform` over the array namespace (see `core/namespace.py`),
and list it below. Settings, saving, ONNX export and the shared tests then know of it.
"""

from .adaptive import Margin, Pts, Smart
from .auto import Auto
from .base import Calibrator
from .boosted import Boosted
from .clustered import Clustered
from .curves import Histogram, Isotonic, Spline
from .floor import Floor
from .linear import Beta, Classwise, Dirichlet, Platt, Quadratic, Structured, Vector
from .names import CALIBRATORS, make_calibrator, register_calibrator
from .sample import Sample
from .temperature import Identity, Temperature

for _kind in (
    Identity,
    Temperature,
    Smart,
    Pts,
    Margin,
    Platt,
    Quadratic,
    Beta,
    Classwise,
    Vector,
    Dirichlet,
    Structured,
    Isotonic,
    Histogram,
    Spline,
    Floor,
    Clustered,
    Boosted,
    Auto,
):
    register_calibrator(_kind)

__all__ = ["CALIBRATORS", "Calibrator", "Sample", "make_calibrator", "register_calibrator"]
