"""The commands that put a bundle to work in production."""

from pathlib import Path
from typing import Annotated

import typer

from ..config.loading import project_params
from ..core.errors import listed
from ..system.extras import require
from .context import require_bundle
from .options import Json, Model, show


def serve(
    model: Model = None,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs CALIBRANT_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port.", min=0, max=65535)] = 8000,
    incoming: Annotated[
        Path | None, typer.Option(help="The folder to log to: monitor.incoming.")
    ] = None,
    max_mb: Annotated[float, typer.Option(help="The largest body, in megabytes.", min=0.001)] = 8,
) -> None:
    """Answer over HTTP with the champion, follow it, and log rows and labels for the monitor."""
    from ..serving.server import run_server

    run_server(model, incoming, host, port, max_mb)


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    model: Model = None,
    alpha: Annotated[float | None, typer.Option(help="Which of the bundle's α to use.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Take probabilities, in place of their logs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a bundle as an ONNX model, for a service with no Python."""
    require("onnx", "onnx")
    from ..export.model import write_onnx

    bundle = require_bundle(model, project_params())
    written = write_onnx(bundle, output, alpha, probabilities)
    inputs, outputs = (
        [one.name for one in side] for side in (written.graph.input, written.graph.output)
    )
    facts = {"output": str(output), "classes": bundle.classes, "inputs": inputs, "outputs": outputs}
    lines = [
        f"Wrote {output}, from {', '.join(inputs)} to {', '.join(outputs)}.",
        f"{written.doc_string} The classes are {listed(bundle.classes)}.",
    ]
    show(as_json, facts, lines)
