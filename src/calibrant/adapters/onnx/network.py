"""A torch network and its bundle as one ONNX model."""

import io
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import compose, helper
from torch import Tensor, nn

from ...core.persistence import write_bytes
from ...model.bundle.bundle import Bundle
from .graph import OPSETS, ROWS
from .model import onnx_model


def write_with_network(
    bundle: Bundle, path: Path, network: nn.Module, example: dict[str, Tensor]
) -> None:
    """The network takes the example's tensors in order, and returns the bundle's inputs."""
    calibration = onnx_model(bundle)
    links = {f"network/{one.name}": one.name for one in calibration.graph.input}
    axes = {
        name: {0: ROWS} | ({} if one.is_floating_point() or one.ndim != 2 else {1: "tokens"})
        for name, one in example.items()
    }
    content: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # Calibrant's own code branches only on the widths, which are fixed.
        warnings.filterwarnings("ignore", "Converting a tensor", module="calibrant")
        torch.onnx.export(
            network,
            tuple(example.values()),
            content,
            input_names=list(example),
            output_names=list(links),
            dynamic_axes=axes | {name: {0: "answers"} for name in links},
            opset_version=OPSETS[""],
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,  # which the runtime does
            dynamo=False,
        )
    first = onnx.load_from_string(content.getvalue())
    first.ir_version = calibration.ir_version = max(first.ir_version, calibration.ir_version)
    for output in calibration.graph.output:  # of which there is one for each token, if any
        output.type.tensor_type.shape.dim[0].dim_param = "answers"
    whole = compose.merge_models(
        first,
        calibration,
        list(links.items()),
        producer_name="calibrant",
        producer_version=calibration.producer_version,
    )
    helper.set_model_props(whole, {one.key: one.value for one in calibration.metadata_props})
    write_bytes(path, whole.SerializeToString())
