"""A small ReLU network with one output, over one flat vector of parameters."""

from itertools import pairwise

import numpy as np

from ..core.numerics import Array
from .adaptive import PullBack

LEAST_TEMPERATURE = 0.1


def initial_parameters(widths: tuple[int, ...], seed: int, temperature: float | None) -> Array:
    """Uniform within `±1/√inputs`. With a temperature, the network starts out as that constant."""
    random = np.random.default_rng(seed)
    layers = [random.uniform(-1, 1, (m + 1, n)) / np.sqrt(m) for m, n in pairwise(widths)]
    if temperature is not None:
        softplus = max(temperature - LEAST_TEMPERATURE, 0.01)
        layers[-1][:-1] = 0
        layers[-1][-1] = softplus + np.log(-np.expm1(-softplus))
    return np.concatenate([layer.ravel() for layer in layers])


def layers_of(widths: tuple[int, ...], parameters: Array) -> list[Array]:
    """Each layer's weights, with its biases as a last row."""
    sizes = [(m + 1) * n for m, n in pairwise(widths)]
    pieces = np.split(parameters, np.cumsum(sizes)[:-1])
    return [piece.reshape(-1, n) for piece, n in zip(pieces, widths[1:], strict=True)]


def log_temperature(
    widths: tuple[int, ...], parameters: Array, inputs: Array
) -> tuple[Array, PullBack]:
    """`log(softplus(network(inputs)) + 0.1)` for each row of inputs."""
    layers, seen = layers_of(widths, parameters), [inputs.T]
    for layer in layers[:-1]:
        seen.append(np.maximum(np.dot(layer[:-1].T, seen[-1]) + layer[-1][:, None], 0))
    output = layers[-1][:-1, 0] @ seen[-1] + layers[-1][-1]
    softplus = np.logaddexp(0, output)
    temperature = softplus + LEAST_TEMPERATURE

    def pull_back(slopes: Array) -> Array:
        error = (slopes * np.exp(output - softplus) / temperature)[None]
        gradients: list[Array] = []
        for depth in reversed(range(len(layers))):
            gradients[:0] = [(seen[depth] @ error.T).ravel(), error.sum(axis=1)]
            if depth:
                error = np.dot(layers[depth][:-1], error) * (seen[depth] > 0)
        return np.concatenate(gradients)

    return np.log(temperature), pull_back
