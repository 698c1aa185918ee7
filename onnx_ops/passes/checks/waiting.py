"""Making a model's work wait for its checks, so that no optimizer drops them and they are the first to fail."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from onnxscript import ir

from onnx_ops.graph import emit, guards, nodes, record
from onnx_ops.graph.expression import INT64, Tensor, constant, measure, static_part
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import leaf


def after(x: ir.Value, zeros: Sequence[ir.Value], before: ir.Node) -> ir.Value:
    """A value equal to `x`, once the checks of these zeros have passed."""
    total = functools.reduce(operator.add, (Tensor(INT64, (1,), value=zero) for zero in zeros))
    return editing.like(x, editing.emitted(guards.after(leaf(x), total), before))


def before_waiting(x: ir.Value) -> tuple[ir.Value, list[Tensor]]:
    """The reverse of `after`: an equal value that waits for no check, and the zeros of those that `x` waits for."""
    zeros = []
    while (wait := x.producer()) and nodes.is_a_wait(wait) and (widened := nodes.made_by(wait.inputs[0], "Reshape")):
        earlier, sizes = nodes.inputs(widened)
        if not nodes.is_typed(earlier, sizes):
            break
        x = earlier
        zeros.append(emit.sliced(leaf(sizes), 0, 0, 1, 1) - 1)
    return x, zeros


def tie_to_the_results(graph: ir.Graph, zero: ir.Value) -> None:
    """Let one tensor wait: the first operand of the nodes that the zero does not need itself."""
    record.start_pass(graph)
    of_results, of_zero = nodes.ancestors(graph.outputs), nodes.ancestors([zero])
    if not any(nodes.is_a_check(x) for node in of_zero - of_results for x in (node, *nodes.within(node))):
        editing.prune([zero])
        return
    needed = of_results - of_zero
    uses = [use for node in graph if node in needed for use in _uses_that_can_wait(node)]
    if uses:
        first, _, operand = uses[0]
        waiting = after(operand, [zero], first)
        for node, position, _ in (use for use in uses if use[2] is operand):
            node.replace_input_with(position, waiting)
    else:
        _let_an_output_wait(graph, zero)
    graph.sort()


def _let_an_output_wait(graph: ir.Graph, zero: ir.Value) -> None:
    """The runtime then copies that output. One that a scatter writes may be meant to stay in its input's buffer."""

    def cost(output: ir.Value) -> tuple[bool, int]:
        return bool(nodes.made_by(nodes.unwrapped(output), *nodes.SCATTERS)), static_part(leaf(output).shape)

    carrier = min(filter(nodes.is_typed, graph.outputs), key=cost)
    waiting = after(carrier, [zero], graph[-1])
    if carrier.producer():
        carrier.name, waiting.name = waiting.name, carrier.name
    graph.outputs[list(graph.outputs).index(carrier)] = waiting


def put_first(main: ir.Graph, is_on_sizes: Callable[[ir.Node], bool]) -> None:
    """At other sizes some node may fail with a message of its own, so every reader of a dynamic input waits."""
    record.start_pass(main)
    for graph in [main, *main.subgraphs()]:
        checks = [node.outputs[0] for node in graph if is_on_sizes(node)]
        if not checks:
            continue
        zero = functools.reduce(operator.add, (measure(Tensor(INT64, (1, 1), value=x), 0) - 1 for x in checks))
        earlier, (first, *_) = nodes.ancestors(checks), graph
        uses = [use for node in nodes.all_nodes(graph) if node not in earlier for use in _uses_that_can_wait(node)]
        known, inner = editing.emitted(zero, first), {graph, *graph.subgraphs()}
        gated: dict[ir.Value, ir.Value] = {}
        for node, position, x in uses:
            is_given = x.graph not in inner or x in graph.inputs
            if is_given and not all(isinstance(dim, int) for dim in x.shape or ()):
                gated[x] = gated.get(x) or after(x, [known], first)
                node.replace_input_with(position, gated[x])
    main.sort()


def _uses_that_can_wait(node: ir.Node) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """The runtime works on constants when it loads a model, and a scatter may write into the buffer of its data."""
    if nodes.is_op(node, "Shape", "Size", "Identity"):
        return
    for position, x in enumerate(node.inputs):
        is_written = position == 0 and (nodes.is_op(node, *nodes.SCATTERS) or not nodes.is_standard(node))
        is_computed = x is not None and nodes.is_typed(x) and x.const_value is None and not nodes.made_by(x, "Constant")
        if x is not None and is_computed and not is_written:
            yield node, position, x


def remove_checks(main: ir.Graph) -> None:
    """Each check of ours comes to pass whatever the inputs are, and so the runtime folds it away."""
    record.start_pass(main)
    unused = []
    for check in filter(nodes.is_a_check, nodes.all_nodes(main)):
        unused.append(check.outputs[0])
        editing.replace(check.outputs[0], editing.emitted(constant([[0]]), check))
    editing.prune(unused)
