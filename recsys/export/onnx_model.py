"""The program as ONNX. Its tables stay in the weights file, which it names as external data."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir
import onnxscript  # noqa: F401  torch would import it only after the work of an export.
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.export import ExportedProgram

from recsys.errors import ConfigError
from recsys.storage import tensors_in

ONNX_FILE = "model.onnx"
_INPUTS = ("dense", "ids", "lengths", "weights")
_OPSET = 18


def save_onnx(program: ExportedProgram, tables: Sequence[str], weights: Path) -> None:
    """Beside `weights`, which holds the program's last inputs under the names `tables`."""
    model = _convert(program)
    graph = model.graph
    with weights.open("rb") as file:
        stored = tensors_in(file)
    for name, value in zip(tables, list(graph.inputs[len(_INPUTS) :]), strict=True):
        _, sizes, start, size = stored[name]
        graph.inputs.remove(value)
        assert value.dtype is not None
        value.name, value.shape = name, (shape := ir.Shape(sizes))
        value.const_value = ir.ExternalTensor(weights.name, start, size, value.dtype, shape=shape, name=name)
        graph.register_initializer(value)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They hold this machine's paths.
    ir.save(model, weights.with_name(ONNX_FILE))


def _convert(program: ExportedProgram) -> ir.Model:
    try:
        with _quietly():
            # Runtimes optimize a graph as they load it, in a fraction of the time that it takes here.
            converted = torch.onnx.export(
                program,
                input_names=_INPUTS,
                output_names=["predictions"],
                opset_version=_OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise ConfigError(f"the tower cannot be written as ONNX ({cause}); export with onnx=false") from error
    assert converted is not None
    return RemoveUnusedNodesPass()(converted.model).model


@contextmanager
def _quietly() -> Iterator[None]:
    """The converter warns of its own workings, such as the ops of libraries that are not installed."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=FutureWarning):
        for log in map(logging.getLogger, ("torch.onnx", "onnx_ir")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield
