"""Maps from a model's logits to probabilities that can be believed."""

from .auto import Auto
from .base import Calibrator
from .binary import Beta, Platt, Quadratic
from .boosted import Boosted
from .clustered import Clustered
from .curves import Histogram, Isotonic, Spline
from .floor import Floor
from .margin import Margin
from .multiclass import Classwise, Dirichlet, Structured, Vector
from .names import CALIBRATORS, make_calibrator, register_calibrator
from .pts import Pts
from .sample import Sample
from .smart import Smart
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
