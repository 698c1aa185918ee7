"""Giving each of the kernels' nodes the function that runs where the library does not."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import VERSION, Edges, kernel_of
from onnx_ops.formats.programs import Program
from onnx_ops.graph import nodes
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.graph.record import OPSET
from onnx_ops.kernels import bodies, steps
from onnx_ops.passes.analysis.inference import opset
from onnx_ops.passes.rules.rule import decline

_FIRST_IR_WITH_FUNCTIONS = 8


class Functions:
    def __init__(self, model: ir.Model, settings: targets.Settings) -> None:
        self._model, self._settings = model, settings
        self._names: dict[Program, str] = {}
        self._taken = {function.name for function in model.functions.values()}
        self._taken |= {node.op_type for node in nodes.all_nodes(model.graph) if kernel_of(node)}

    def name_of(self, program: Program) -> str:
        """Each distinct program needs a name of its own."""
        if program not in self._names:
            names = (Edges(program.dtype, steps.format_of(program), number).name for number in range(Edges.COUNT))
            if (name := next((name for name in names if name not in self._taken), None)) is None:
                decline(f"the model has {Edges.COUNT} programs already")
            self._names[program] = name
            self._taken.add(name)
        return self._names[program]

    def add_missing(self) -> None:
        model, programs = self._model, {name: program for program, name in self._names.items()}
        version = max(opset(model), OPSET)  # an older model is raised to that afterwards
        for node in nodes.all_nodes(model.graph):
            kernel = kernel_of(node)
            if kernel is None or node.op_identifier() in model.functions:
                continue
            if kernel.name in programs:
                function = bodies.of_program(kernel.name, programs[kernel.name], self._settings, version)
            elif isinstance(kernel, Edges):  # the file came without its body
                continue
            else:
                function = bodies.function(kernel, self._settings, version)
            model.functions[node.op_identifier()] = function
            model.opset_imports[DOMAIN] = VERSION
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
