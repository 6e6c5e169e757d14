"""An array of class names that a class's number or flag can be compared with."""

from numbers import Number
from typing import Any

import numpy as np

from .names import class_key


class NameArray(np.ndarray):
    """Names are text, so a plain array of them would silently differ from the label 1.

    >>> np.array(["0", "1", "review"], object).view(NameArray) == 1
    array([False,  True, False])
    """

    def __eq__(self, other: Any) -> Any:
        names, others = np.asarray(self), np.asarray(other)
        if isinstance(other, Number) or others.dtype.kind in "biuf":
            return _keys(names) == _keys(others)
        return names == other

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _keys(values: Any) -> Any:
    distinct, places = np.unique(values.astype(str), return_inverse=True)
    return np.array([class_key(name) for name in distinct.tolist()], str)[places].reshape(
        values.shape
    )
