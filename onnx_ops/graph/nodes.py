"""Reading the nodes of an existing graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numpy.typing import NDArray
from onnxscript import ir

RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")
GATHERS = ("Gather", "GatherElements", "GatherND")
BY_COORDINATES = ("GatherElements", "GatherND", "ScatterND", "ScatterElements")  # which may have a better form
ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "Mean", "Max", "Min", "Clip", "Where", "Cast", "Identity"),
    *("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "IsNaN", "IsInf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Shrink", "Swish"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Softsign"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Not", "And", "Or", "Xor"),
    *("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
)

CHECK, WAIT = "onnx_ops check", "onnx_ops wait"  # the doc strings of the nodes that guards.py makes
LOOP = "onnx_ops.loop"  # under this key a Loop's metadata has the line of Python that it stands for

_NUMBERS = ("value_int", "value_ints", "value_float", "value_floats")


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx")


def is_op(node: ir.Node | None, *operators: str) -> bool:
    return node is not None and is_standard(node) and node.op_type in operators


def is_a_check(node: ir.Node) -> bool:
    return node.doc_string == CHECK and node.op_type == "Reshape"


def is_a_wait(node: ir.Node) -> bool:
    """Whether it only passes a tensor on, once a check has passed. To look through it would lose that check."""
    return node.doc_string == WAIT and node.op_type == "Squeeze"


def is_a_python_loop(node: ir.Node) -> bool:
    return LOOP in node.metadata_props


def is_pointwise_convolution(node: ir.Node) -> bool:
    """Of a Conv whose weight has a shape."""
    is_dense = set(attribute(node, "strides", ())) <= {1} and not any(attribute(node, "pads", ()))
    weight = inputs(node)[1].shape
    return is_dense and weight is not None and all(dim == 1 for dim in weight[2:])


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if is_op(node, *operators) else None


def inputs(node: ir.Node) -> list[ir.Value]:
    """Without those that are left out."""
    return [value for value in node.inputs if value]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def settings(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def reduction_of(node: ir.Node) -> str:
    return attribute(node, "reduction", "none") if is_op(node, *SCATTERS) else "none"


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(attribute(transpose, "perm", range(rank)[::-1]))


def label(node: ir.Node) -> str:
    """Its name, or that of its first output."""
    return node.name or node.outputs[0].name or ""


def described(node: ir.Node) -> str:
    return f"{node.op_type} {label(node)!r}"


def is_typed(*values: ir.Value | None) -> bool:
    """Whether these are tensors of a known type and rank."""
    return all(x is not None and isinstance(x.type, ir.TensorType) and x.shape is not None for x in values)


def stored(value: ir.Value | None) -> NDArray[Any] | None:
    """The contents of a constant of numbers. An initializer that is also an input is only a default."""
    if value is None or value.is_graph_input():
        return None
    tensor = value.const_value
    if node := made_by(value, "Constant"):
        has_numbers = any(name in node.attributes for name in _NUMBERS)
        tensor = ir.convenience.get_const_tensor(value) if has_numbers else attribute(node, "value")
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        return None
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    # Without a folder, it follows a link. models/files.py has made sure that ONNX Runtime would too.
    whole = ir.ExternalTensor(tensor.path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name="")
    return whole.numpy() if tensor.base_dir else None


def through(value: ir.Value, *passable: str, unless: Callable[[ir.Node], bool] = lambda _: False) -> list[ir.Value]:
    """The one walk back through a graph: the value, then the first input of each such operator that led to it."""
    chain = [value]
    while (node := made_by(chain[-1], *passable)) and node.inputs and node.inputs[0]:
        if unless(node) or is_a_wait(node):
            break
        chain.append(node.inputs[0])
    return chain


def unwrapped(value: ir.Value) -> ir.Value:
    return through(value, "Identity")[-1]


def all_nodes(graph: Any) -> list[ir.Node]:
    """Those of a graph or a function, and of its subgraphs, in order. A list, so that the caller may edit."""
    return list(ir.traversal.RecursiveGraphIterator(graph))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH and not x.is_ref()]


def within(node: ir.Node) -> Iterator[ir.Node]:
    return (inner for graph in subgraphs(node) for inner in ir.traversal.RecursiveGraphIterator(graph))


def ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes from which these are computed."""
    pending, found = list(values), set()
    while pending:
        if (node := pending.pop().producer()) and node not in found:
            found.add(node)
            pending += [x for member in (node, *within(node)) for x in inputs(member)]
            pending += [x for graph in subgraphs(node) for x in graph.outputs]
    return found
