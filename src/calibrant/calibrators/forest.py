"""Small trees as a few arrays, which NumPy applies without walking them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.categories import check_kind
from ..core.numerics import Array, by_blocks

MOST_LEAVES = 8
LEAF_OF_BIT = np.log2(np.maximum(np.arange(1 << MOST_LEAVES), 1)).astype(np.int64)

Node = Mapping[str, Any]
"""A leaf or a split, as LightGBM dumps it."""


@dataclass(frozen=True, eq=False)
class Cut:
    """How one input is cut into bins, and where the trees let each bin go.

    With m `edges`, bins 0 to m are a number's ranges, or m categories and then all others. Bin
    m + 1 is a missing value.
    """

    column: int
    edges: Array
    is_category: bool
    reach: Array
    """uint8, (m + 2, trees): a bit for each leaf that a row in that bin may end in."""
    saw_missing: bool

    def bins(self, values: Array) -> Array:
        """Each value's bin."""
        check_kind(values, self.is_category, self.column)
        count = len(self.edges)
        bins = np.searchsorted(self.edges, values)
        if self.is_category:
            bins[np.append(self.edges, np.nan)[bins] != values] = count
        bins[np.isnan(values)] = count + 1
        return bins


@dataclass(frozen=True, eq=False)
class Forest:
    """Each input rules out some leaves of every tree, until one is left (Lucchese et al. 2015)."""

    cuts: list[Cut]
    values: Array
    """(trees, `MOST_LEAVES`)."""

    @classmethod
    def of(cls, roots: Sequence[Node], columns: Array, categories: Mapping[int, Array]) -> Self:
        """From trees on some `columns` of the inputs, with categories coded as `numbered` does."""
        roots = [root for root in roots if "split_feature" in root]
        values, splits = np.zeros((len(roots), MOST_LEAVES)), dict[int, list[Any]]()

        def visit(node: Node, tree: int) -> int:
            if "leaf_index" in node:
                values[tree, node["leaf_index"]] = node["leaf_value"]
                return int(1 << node["leaf_index"])
            left, right = visit(node["left_child"], tree), visit(node["right_child"], tree)
            splits.setdefault(int(columns[node["split_feature"]]), []).append(
                (node, tree, left, right)
            )
            return left | right

        leaves = np.array([visit(root, tree) for tree, root in enumerate(roots)], np.uint8)
        cuts = []
        for column, found in sorted(splits.items()):
            edges, lefts = _sides([node for node, *_ in found], categories.get(column))
            reach = np.tile(leaves, (len(edges) + 2, 1))
            for goes_left, (_, tree, left, right) in zip(lefts, found, strict=True):
                reach[:, tree] &= ~np.where(goes_left, right, left).astype(np.uint8)
            saw_missing = found[0][0]["missing_type"] == "NaN"
            cuts.append(Cut(column, edges, column in categories, reach, saw_missing))
        return cls(cuts, values)

    def leaves(self, inputs: Mapping[int, Array] | Array) -> Array:
        """Each row's leaf in each tree, (n, trees). `inputs[j]` is column j of every row."""
        return LEAF_OF_BIT[
            self._bits([cut.bins(inputs[cut.column]) for cut in self.cuts], slice(None))
        ]

    def predict(self, inputs: Mapping[int, Array]) -> Array:
        """The sum of each row's leaves."""
        bins, trees = [cut.bins(inputs[cut.column]) for cut in self.cuts], len(self.values)
        table, starts = self.values.ravel(), MOST_LEAVES * np.arange(trees)
        return by_blocks(
            lambda rows: table.take(LEAF_OF_BIT.take(self._bits(bins, rows)) + starts).sum(axis=1),
            (len(bins[0]), trees),
        )

    def _bits(self, bins: list[Array], rows: slice) -> Array:
        bits = self.cuts[0].reach.take(bins[0][rows], axis=0)
        for cut, own in zip(self.cuts[1:], bins[1:], strict=True):
            bits &= cut.reach.take(own[rows], axis=0)
        return bits


def numbered(values: Array, categories: Array) -> Array:
    """Sorted categories count from 1, and a missing value is 0. Any other is NaN."""
    places = np.searchsorted(categories, values)
    is_known = np.append(categories, np.nan)[places] == values
    return np.where(np.isnan(values), 0, np.where(is_known, places + 1, np.nan))


def _sides(nodes: list[Node], categories: Array | None) -> tuple[Array, list[Array]]:
    """One column's edges, and which of its bins each split sends left."""
    if categories is not None:
        numbers = np.append(1 + np.arange(len(categories)), [-1, 0])
        chosen = (list(map(int, str(node["threshold"]).split("||"))) for node in nodes)
        return categories.astype(np.float64), [np.isin(numbers, left) for left in chosen]
    edges = np.unique([float(node["threshold"]) for node in nodes])
    tops = np.append(edges, np.inf)
    return edges, [np.append(tops <= node["threshold"], _missing_goes_left(node)) for node in nodes]


def _missing_goes_left(node: Node) -> bool:
    """Where the fit saw no missing value, one goes with most rows, and is not taken for a zero."""
    if node["missing_type"] == "NaN":
        return bool(node["default_left"])
    left, right = (node[side] for side in ("left_child", "right_child"))
    return bool(_rows(left) >= _rows(right))


def _rows(node: Node) -> int:
    return int(node.get("internal_count", node.get("leaf_count")))
