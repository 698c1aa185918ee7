"""Capturing, reading and running the FX graphs of exported programs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.onnx._internal.exporter import _capture_strategies, _flags
from torch.utils import _pytree as pytree

LINE = "onnx_ops.line"  # a key of a node's custom metadata, which survives decomposition
Held = dict[Node, tuple[str, Any]]  # by placeholder: the name of a parameter, buffer or constant, and that tensor
_LASTING = "BUFFER_MUTATION", "PARAMETER_MUTATION"
_ASSERTIONS = "_assert_", "sym_constrain", "onnx_ops.check"


@_flags.set_onnx_exporting_flag  # libraries ask for it, to choose code that can be exported
def capture(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, strict: bool) -> ExportedProgram:
    """`torch.export.export` with the settings of the ONNX exporter."""
    with (
        _capture_strategies._patch_dynamo_unsupported_functions(),
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        return torch.export.export(
            model, args, kwargs, dynamic_shapes=shapes, strict=strict, prefer_deferred_runtime_asserts_over_guards=True
        )


def modules(program: ExportedProgram) -> list[GraphModule]:
    """The program's own, and then those of its `torch.cond` and `torch.while_loop`."""
    return [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def nodes(program: ExportedProgram) -> Iterator[Node]:
    return (node for module in modules(program) for node in module.graph.nodes)


def user_inputs(program: ExportedProgram) -> list[Node]:
    """One for each leaf of the arguments, be it a tensor or a constant."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Node]:
    """With the inputs that it writes to, which the exporter returns too."""
    return [node for node, spec in _outputs(program) if spec.kind.name.startswith("USER_")]


def lasting_writes(program: ExportedProgram) -> dict[str, Node]:
    """By the name of each buffer or parameter that a functional program changes: its new contents."""
    return {spec.target: node for node, spec in _outputs(program) if spec.kind.name in _LASTING}


def _outputs(program: ExportedProgram) -> list[tuple[Node, Any]]:
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return [(node, spec) for node, spec in pairs if isinstance(node, Node)]


def held_tensors(program: ExportedProgram) -> Held:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    tensors = {**program.state_dict, **program.constants}
    return {node: (spec.target, tensors[spec.target]) for node, spec in pairs if spec.target in tensors}


def graph_in_hand() -> Graph | None:
    """What non-strict capture has traced so far. Within an op it is out of reach."""
    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


def note_line(line: Callable[[], str]) -> None:
    """Give it to the nodes that were traced since the last call."""
    graph = graph_in_hand()
    new = list(
        itertools.takewhile(lambda x: LINE not in x.meta.get("custom", ()), reversed(graph.nodes) if graph else ())
    )
    text = line() if new else ""
    for node in new:
        node.meta["custom"] = node.meta.get("custom", {}) | {LINE: text}


def was_traced_as(node: Node, name: str) -> bool:
    """Whether the node comes from decomposing the aten op of this name."""
    pending = list(node.meta.get("from_node", ()))
    while pending:
        source = pending.pop()
        if source.target.startswith(f"aten.{name}."):
            return True
        pending += source.from_node
    return False


def writes_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def operands(node: Node) -> list[Node]:
    """In order, each as often as it is given."""
    return [x for x in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(x, Node)]


def measures(node: Node) -> bool:
    """Whether it reads only the sizes or strides of a tensor."""
    return str(node.target).startswith(("aten.sym_s", "aten.sym_numel", "aten._assert_tensor_metadata"))


def switches_a_mode(node: Node) -> bool:
    return node.target in (torch.amp.autocast_mode._enter_autocast, torch._C._set_grad_enabled)


def writes_to_padding(program: ExportedProgram) -> bool:
    """Whether it writes in place to the input or the result of a `pad`, or to a view of one."""

    def owner(node: Node) -> Node:
        is_an_alias = getattr(node.target, "is_view", False) or writes_in_place(node)
        return owner(node.all_input_nodes[0]) if is_an_alias else node

    pads = program.graph.find_nodes(op="call_function", target=torch.ops.aten.pad.default)
    written = {owner(node) for node in program.graph.nodes if writes_in_place(node)}
    return any(pad in written or owner(pad.all_input_nodes[0]) in written for pad in pads)


def is_an_assertion(node: Node) -> bool:
    return node.op == "call_function" and any(word in str(node.target) for word in _ASSERTIONS)


def stepper(program: ExportedProgram, args: Any, kwargs: Any) -> Callable[[Node], Any]:
    """A function that runs the program as far as a node, and returns that node's value. It changes no tensor.

    It skips assertions. One moves to the birth of its size, where it may stand before the branch that it belongs to.
    """
    given = program._graph_module_flat_inputs(args, kwargs or {})
    runner = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    runner.args_iter = iter(x.clone() if type(x) is torch.Tensor else x for x in given)
    coming = iter(program.graph.nodes)

    def value_of(wanted: Node) -> Any:
        while wanted not in runner.env:
            node = next(coming)
            runner.env[node] = None if is_an_assertion(node) else runner.run_node(node)
        return runner.env[wanted]

    return value_of


def results(program: ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    """Those that the model returns, without what it writes to its buffers and inputs."""
    kinds = [spec.kind.name for spec in program.graph_signature.output_specs]
    found = stepper(program, args, kwargs)(program.graph.output_node())
    return [result for result, kind in zip(found, kinds, strict=True) if kind == "USER_OUTPUT"]


def name_the_true_results(program: ExportedProgram) -> None:
    """The exporter widens a sum in float16 and casts it back, but then takes the wide one for the result, by name."""
    returned = pytree.tree_leaves(program.graph.output_node().args)
    for spec, result in zip(program.graph_signature.output_specs, returned, strict=False):
        wide = result.args[0] if isinstance(result, Node) and result.args else None
        if isinstance(wide, Node) and wide.name == spec.arg.name != result.name:
            wide.name, result.name = result.name, wide.name


def drop_unused_numbers(program: ExportedProgram) -> None:
    """The exporter drops assertions, but not what they compared, and some of that has no translation."""
    kinds = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    for module in modules(program):
        for node in reversed(module.graph.nodes):
            if node.op == "call_function" and not node.users and isinstance(node.meta.get("val"), kinds):
                module.graph.erase_node(node)
        module.recompile()
