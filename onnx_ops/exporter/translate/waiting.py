"""Making a model's work wait for its checks, so that no optimizer drops them and they are the first to fail."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator

from onnxscript import ir

from onnx_ops.exporter.translate.checks import OF_SIZES
from onnx_ops.graph import guards, nodes, record
from onnx_ops.graph.expression import INT64, Tensor, measure, static_part
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import leaf


def tie_to_the_results(graph: ir.Graph, zero: ir.Value) -> None:
    """Let one operand wait: the first of those that the zero does not need itself."""
    record.start_pass(graph)
    waiting, needed = Tensor(INT64, (1,), value=zero), _ancestors(graph.outputs) - _ancestors([zero])
    use = next((use for node in graph if node in needed for use in _uses_that_can_wait(node)), None)
    if use is not None:
        node, position = use
        node.replace_input_with(position, _after(node.inputs[position], waiting, node))  # type: ignore[arg-type]
    else:
        _let_an_output_wait(graph, waiting)
    graph.sort()


def _let_an_output_wait(graph: ir.Graph, zero: Tensor) -> None:
    """The runtime then copies that output. One that a scatter writes may be meant to stay in its input's buffer."""

    def cost(output: ir.Value) -> tuple[bool, int]:
        return bool(nodes.made_by(nodes.unwrapped(output), *nodes.SCATTERS)), static_part(leaf(output).shape)

    carrier = min(filter(nodes.is_typed, graph.outputs), key=cost)
    waiting = _after(carrier, zero, graph[-1])
    if carrier.producer():
        carrier.name, waiting.name = waiting.name, carrier.name
    graph.outputs[list(graph.outputs).index(carrier)] = waiting


def put_size_checks_first(main: ir.Graph) -> None:
    """At other sizes some node may fail with a message of its own, so every reader of a dynamic input waits."""
    record.start_pass(main)
    for graph in [main, *main.subgraphs()]:
        checks = [node.outputs[0] for node in graph if (node.name or "").startswith(OF_SIZES)]
        if not checks:
            continue
        zero = functools.reduce(operator.add, (measure(Tensor(INT64, (1, 1), value=x), 0) - 1 for x in checks))
        earlier, (first, *_) = _ancestors(checks), graph
        uses = [use for node in nodes.all_nodes(graph) if node not in earlier for use in _uses_that_can_wait(node)]
        known = Tensor(INT64, (1,), value=editing.emitted(zero, first))
        inner = {graph, *graph.subgraphs()}
        gated: dict[ir.Value, ir.Value] = {}
        for node, position in uses:
            x = node.inputs[position]
            if (
                x is not None
                and (x.graph not in inner or x in graph.inputs)
                and not all(isinstance(dim, int) for dim in x.shape or ())
            ):
                gated[x] = gated.get(x) or _after(x, known, first)
                node.replace_input_with(position, gated[x])
    main.sort()


def _uses_that_can_wait(node: ir.Node) -> Iterator[tuple[ir.Node, int]]:
    """The runtime works on constants when it loads a model, and a scatter may write into the buffer of its data."""
    if nodes.is_op(node, "Shape", "Size", "Identity"):
        return
    for position, x in enumerate(node.inputs):
        is_written = position == 0 and (nodes.is_op(node, *nodes.SCATTERS) or not nodes.is_standard(node))
        is_computed = x is not None and nodes.is_typed(x) and x.const_value is None and not nodes.made_by(x, "Constant")
        if is_computed and not is_written:
            yield node, position


def _after(x: ir.Value, zero: Tensor, before: ir.Node) -> ir.Value:
    waiting = editing.emitted(guards.after(leaf(x), zero), before)
    waiting.type, waiting.shape = x.type, x.shape
    return waiting


def _ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    pending, found = list(values), set()
    while pending:
        if (node := pending.pop().producer()) and node not in found:
            found.add(node)
            pending += [x for member in (node, *nodes.within(node)) for x in nodes.inputs(member)]
            pending += [x for graph in nodes.subgraphs(node) for x in graph.outputs]
    return found
