"""Small boosted trees: grown with LightGBM, kept as a few arrays, and applied without it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, Literal, Self

import numpy as np

from ...core.inputs.features import categories_in, check_kind, codes_of
from ...core.namespace import NUMPY, namespace_of
from ...core.numerics import LEAST_LOG, Array, row_max, row_sum
from .sample import Sample

MOST_LEAVES = 8

Node = Mapping[str, Any]
"""A leaf or a split, as LightGBM dumps it."""
TreeInputs = Literal["features", "scores", "both"]
"""What the trees may split on."""

_LEAF_OF_BIT = np.log2(np.maximum(np.arange(1 << MOST_LEAVES), 1)).astype(np.int64)
_MOST_COLUMNS = 64
_MOST_SPLIT_CATEGORIES = 254
_MOST_COPIES = 20_000
_FIXED = {
    "objective": "none",
    "metric": "none",
    "num_leaves": MOST_LEAVES,
    "max_cat_to_onehot": 64,  # sets of categories overfit, where one at a time does not
    "feature_pre_filter": False,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbosity": -1,
}


@dataclass(frozen=True, eq=False)
class Cut:
    """How one input is cut into bins, and which leaves each bin can reach.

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
        if (xp := namespace_of(values)) is NUMPY:
            check_kind(values, self.is_category, self.column)
        count, bins = len(self.edges), xp.searchsorted(self.edges, values)
        if self.is_category:
            bins = xp.where(xp.take(np.append(self.edges, np.nan), bins) == values, bins, count)
        return xp.where(xp.isnan(values), count + 1, bins)


@dataclass(frozen=True, eq=False)
class Forest:
    """Each input rules out some leaves of every tree, until one is left.

    This is QuickScorer (Lucchese et al. 2015).
    """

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
        return self._leaves([cut.bins(inputs[cut.column]) for cut in self.cuts])

    def predict(self, inputs: Mapping[int, Array]) -> Array:
        """The sum of each case's leaves. The inputs need only broadcast against one another."""
        bins, trees = [cut.bins(inputs[cut.column]) for cut in self.cuts], len(self.values)
        xp, (rows, *cases) = namespace_of(bins[-1]), bins[-1].shape
        table, starts = self.values.ravel(), xp.asarray(MOST_LEAVES * np.arange(trees))
        return xp.by_blocks(
            lambda at: xp.sum(xp.take(table, self._leaves([own[at] for own in bins]) + starts)),
            (rows, math.prod(cases) * trees),
        )

    def _leaves(self, bins: list[Array]) -> Array:
        xp = namespace_of(bins[0])
        reaches = (xp.take(cut.reach, own) for cut, own in zip(self.cuts, bins, strict=True))
        return xp.take(_LEAF_OF_BIT, reduce(and_, reaches))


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


def missing_library() -> str | None:
    """Why LightGBM cannot be used, if it cannot. On macOS it needs Homebrew's libomp."""
    try:
        import lightgbm  # noqa: F401
    except (ImportError, OSError) as error:
        return f"LightGBM does not load ({error}). On macOS, run: brew install libomp"
    return None


def _class_codes(classes: int) -> Array:
    """Each class's code, as a category."""
    return codes_of(np.arange(classes).astype(np.str_))


@dataclass(frozen=True)
class TopClasses:
    """The classes whose logits the trees move: class 1 of two, or else each row's likeliest few.

    Every pair of a row and such a class is one case for the same trees, so their number does not
    grow with the classes.
    """

    logs: Array
    """Log-probabilities, (n, K), kept finite."""
    classes: Array
    """(n, m)."""

    @classmethod
    def of(cls, logits: Array, count: int) -> Self:
        """At most `count` in each row."""
        xp = namespace_of(logits)
        logs = xp.maximum(xp.log_softmax(logits), LEAST_LOG)
        if logs.shape[1] == 2:
            return cls(logs, xp.full(logs, 1)[:, None])
        rest, chosen = xp.copy(logs), []
        for _ in range(min(count, logs.shape[1])):
            chosen.append(xp.argmax(rest))
            rest = xp.put(rest, chosen[-1], -np.inf)
        return cls(logs, xp.column_stack(chosen))

    def inputs(self, features: Array, columns: list[int]) -> dict[int, Array]:
        """Some of the trees' inputs: features (n, 1), then a case's log-odds and class (n, m)."""
        xp, width, count = namespace_of(features), features.shape[1], self.classes.shape[1]
        found = {at: features[:, at : at + 1] for at in columns if at < width}
        if width in columns:
            odds = [xp.class_log_odds(self.logs, self.classes[:, at]) for at in range(count)]
            found[width] = xp.column_stack(odds)
        if width + 1 in columns:
            found[width + 1] = xp.take(_class_codes(self.logs.shape[1]), self.classes)
        return found


class Residuals:
    """Labelled rows, with the log loss of any offsets to their top classes' logits."""

    def __init__(self, sample: Sample, top_classes: int) -> None:
        if sample.features is None:
            raise ValueError("Trees need features.")
        self.features, self.weights = sample.features, sample.weights
        self.top = found = TopClasses.of(sample.logits, top_classes)
        self._own = np.take_along_axis(found.logs, found.classes, axis=1)
        self._is_label = found.classes == sample.labels[:, None]
        rest = np.exp(found.logs)
        np.put_along_axis(rest, found.classes, 0, axis=1)
        self._rest = np.log(np.maximum(row_sum(rest), 1e-300))

    def loss(self, offsets: Array) -> float:
        """The summed log loss, up to a constant that does not depend on the offsets."""
        offsets = offsets.reshape(self._own.shape)
        return float(self.weights @ (self._log_total(offsets) - row_sum(offsets * self._is_label)))

    def slopes(self, offsets: Array) -> tuple[Array, Array]:
        """That loss's first and second derivatives in each case's offset."""
        offsets, weights = offsets.reshape(self._own.shape), self.weights[:, None]
        chances = np.exp(self._own + offsets - self._log_total(offsets)[:, None])
        first, second = chances - self._is_label, chances * (1 - chances)
        return (weights * first).ravel(), (weights * second).ravel()

    def _log_total(self, offsets: Array) -> Array:
        moved = self._own + offsets
        top = np.maximum(row_max(moved), self._rest)
        return top + np.log(row_sum(np.exp(moved - top[:, None])) + np.exp(self._rest - top))


class Grower:
    """Adds a tree at a time to the logits of a sample, and scores any held-out rows."""

    def __init__(
        self,
        sample: Sample,
        options: Mapping[str, Any],
        top_classes: int,
        held: Sample | None = None,
        sees: TreeInputs = "both",
    ) -> None:
        import lightgbm

        self._cases = cases = Residuals(_as_rows(sample), top_classes)
        width, found = cases.features.shape[1], categories_in(cases.features, cases.weights)
        found[width + 1] = _class_codes(sample.classes)[
            np.argsort(-np.bincount(sample.labels, sample.weights), kind="stable")
        ]
        self._categories = {at: np.sort(own[:_MOST_SPLIT_CATEGORIES]) for at, own in found.items()}
        scores = [width, width + 1][: 1 + (sample.classes > 2)]
        self._columns = [] if sees == "scores" else self._promising_features()
        self._columns += [] if sees == "features" else scores
        params = _FIXED | dict(options)
        data = lightgbm.Dataset(
            self._matrix(cases),
            categorical_feature=[i for i, at in enumerate(self._columns) if at in found],
            params=params,
        )
        self._booster = lightgbm.Booster(params, data)
        if held is not None:
            self._held = Residuals(held, top_classes)
            self._booster.add_valid(
                data.create_valid(self._matrix(self._held), params=params), "held"
            )

    def grow(self, trees: int = 1) -> Self:
        """Add some trees."""
        for _ in range(trees if self._can_split() else 0):
            self._booster.update(fobj=lambda offsets, _: self._cases.slopes(offsets))
        return self

    def held_loss(self) -> float:
        """How much the trees have changed the held-out rows' summed log loss."""
        [(_, _, loss, _)] = self._booster.eval_valid(lambda at, _: ("", self._held.loss(at), False))
        return float(loss)

    def forest(self) -> Forest:
        """The trees so far."""
        roots = [tree["tree_structure"] for tree in self._booster.dump_model()["tree_info"]]
        return Forest.of(roots, np.array(self._columns), self._categories)

    def _can_split(self) -> bool:
        """LightGBM fails if no column has two bins."""
        data = self._booster.train_set
        return any(data.feature_num_bin(at) > 1 for at in range(len(self._columns)))

    def _matrix(self, cases: Residuals) -> Array:
        inputs = cases.top.inputs(cases.features, self._columns)
        shape = cases.top.classes.shape
        inputs = {at: np.broadcast_to(values, shape).ravel() for at, values in inputs.items()}
        for at in inputs.keys() & self._categories:
            inputs[at] = numbered(inputs[at], self._categories[at])
        return np.column_stack([inputs[at] for at in self._columns])

    def _promising_features(self) -> list[int]:
        """Screen many features: categories, then numbers whose halves differ most in residual."""
        features, count = self._cases.features, self._cases.top.classes.size
        if features.shape[1] <= _MOST_COLUMNS:
            return list(range(features.shape[1]))
        errors = self._cases.slopes(np.zeros(count))[0].reshape(len(features), -1)[:, 0]
        errors, merits = (errors - errors.mean()).astype(np.float32), []
        for block in np.array_split(features, features.shape[1] // _MOST_COLUMNS, axis=1):
            is_high = (block > np.nan_to_num(block).mean(axis=0)).astype(np.float32)
            share = is_high.mean(axis=0)
            merits += ((errors @ is_high) ** 2 / (share * (1 - share) + 1e-9)).tolist()
        ranked = sorted(
            range(len(merits)), key=lambda at: (at not in self._categories, -merits[at])
        )
        return sorted(ranked[:_MOST_COLUMNS])


def _as_rows(sample: Sample) -> Sample:
    """LightGBM samples and counts rows, not weights, so heavy rows are split into copies."""
    unit = max(1.0, sample.size / max(len(sample), _MOST_COPIES))
    copies = np.maximum(np.round(sample.weights / unit), 1).astype(np.int64)
    rows = np.repeat(np.arange(len(sample)), copies)
    features = None if sample.features is None else sample.features[rows]
    return Sample(
        sample.logits[rows], sample.labels[rows], (sample.weights / copies)[rows], features
    )
