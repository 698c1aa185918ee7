"""Steering the tracer of non-strict capture, so that a stretch of its graph can become a program of its own."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._export.verifier import TrainingIRVerifier
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils import _pytree as pytree

from onnx_ops.exporter.torch_private import symbols

_FACTS = (
    *("guards", "axioms", "var_to_range", "replacements", "replacements_slocs", "unbacked_renamings", "divisible"),
    *("size_like", "pending_fresh_unbacked_symbols", "ignorable_fresh_unbacked_symbols"),
)
_CACHED = [method for method in vars(ShapeEnv).values() if hasattr(method, "cache_clear")]


def _tracer() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    return mode.tracer


def graph() -> Graph:
    return _tracer().graph


def fake_mode() -> Any:
    return torch._guards.detect_fake_mode()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Within, real tensors behave as they do outside capture."""
    with proxy_tensor.disable_proxy_modes_tracing(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
        yield


class Facts:
    """All that capture knows about its symbols at one moment."""

    def __init__(self, mode: Any) -> None:
        self._mode, self._environment = mode, mode.shape_env
        self._known = {name: copy.copy(getattr(self._environment, name)) for name in _FACTS}
        self._asserted = {key: list(found) for key, found in self._environment.deferred_runtime_asserts.items()}

    def knows(self, term: Any) -> bool:
        """Whether all its symbols existed by then."""
        return all(symbol in self._known["var_to_range"] for symbol in term.free_symbols)

    def about(self, subjects: Collection[Any]) -> list[str]:
        """The ranges of these symbols, and the relations among them alone."""
        ranges = [f"{x} in {self._known['var_to_range'].get(x)}" for x in subjects]
        relations = [x for x in self._known["axioms"] if all(symbol in subjects for symbol in x.free_symbols)]
        return [*ranges, *(f"{x} is {self._known['axioms'][x]}" for x in relations)]

    def restore(self) -> None:
        environment = self._environment
        forget_contents(self._mode)
        environment.deferred_runtime_asserts = {key: list(found) for key, found in self._asserted.items()}
        if all(getattr(environment, name) == saved for name, saved in self._known.items()):
            return
        for name, saved in self._known.items():
            held = getattr(environment, name)
            held.clear()
            held.extend(saved) if isinstance(held, list) else held.update(saved)
        for method in _CACHED:
            method.cache_clear()
        environment.fake_tensor_cache.clear()
        environment._replacements_version_counter = getattr(environment, "_replacements_version_counter", 0) + 1

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        present = Facts(self._mode)
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def assert_in(self, module: GraphModule, earlier: Facts) -> None:
        """Write what was asserted since then as nodes, from which a later trace learns it again."""
        with self.in_force(), proxy_tensor.disable_proxy_modes_tracing():
            self._environment.deferred_runtime_asserts = {
                key: [x for x in found if not any(x is old for old in earlier._asserted.get(key, ()))]
                for key, found in self._asserted.items()
            }
            insert_deferred_runtime_asserts(module, self._environment, "body", export=True)
        module.recompile()


def forget_contents(mode: Any) -> None:
    """A fake tensor remembers the symbols that `item` and `nonzero` gave it."""
    mode.epoch += 1


class Checkpoint:
    """What the tracer knows at one moment: its facts, and the node of each tensor and number."""

    def __init__(self) -> None:
        tracer = self._tracer = _tracer()
        self.facts = Facts(fake_mode())
        self._tensors = {id(x): (x, slot) for x, slot in tracer.tensor_tracker.items()}
        self._numbers, self._symbols = dict(tracer.symnode_tracker.sym_node_dict), dict(tracer.sympy_expr_tracker)
        self._unwritten = [(thunk, thunk.f) for thunk in self._numbers.values() if thunk.f is not None]
        self._constants = [
            (x, getattr(x, "constant", None)) for x, slot in self._tensors.values() if slot.constant is not None
        ]

    def has(self, thing: object) -> bool:
        """Whether this tensor or number was there by then."""
        return thing.node in self._numbers if isinstance(thing, symbols.Symbolic) else id(thing) in self._tensors

    def restore(self) -> None:
        tracer = self._tracer
        self.facts.restore()
        tracer.tensor_tracker.clear()
        for x, slot in self._tensors.values():
            tracer.tensor_tracker[x] = slot
        tracer.symnode_tracker.sym_node_dict, tracer.sympy_expr_tracker = dict(self._numbers), dict(self._symbols)
        for thunk, write in self._unwritten:
            thunk.f, thunk.r = write, None
        for x, constant in self._constants:
            x.constant = constant

    def show_constants(self, unless: set[int]) -> None:
        for x, constant in self._constants:
            if storage_of(x) not in unless:
                x.constant, self._tracer.tensor_tracker[x] = constant, self._tensors[id(x)][1]

    def hide_constants(self, among: set[int] | None = None) -> None:
        """Capture computes with the contents of a `torch.tensor(0)`, and would change them for good by `+=`."""
        for x, _ in self._constants:
            if among is None or storage_of(x) in among:
                x.constant = None
                self._tracer.tensor_tracker[x] = proxy_tensor._ProxyTensor(self._tracer.tensor_tracker[x].proxy, None)


def storage_of(x: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def last_node() -> Node:
    return next(iter(reversed(graph().nodes)))


def nodes_after(node: Node) -> list[Node]:
    return list(itertools.takewhile(lambda x: x is not node, reversed(graph().nodes)))[::-1]


def erase(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.args, node.kwargs = (), {}
    for node in nodes:
        node.graph.erase_node(node)


def erase_unused_constants() -> None:
    """`node_of` makes a node for a constant each time, and `torch.export` fails on one that nothing uses."""
    erase([node for node in graph().find_nodes(op="get_attr") if not node.users])


def simplified(term: Any) -> Any:
    return fake_mode().shape_env.replace(term)


def number_for(term: Any) -> Any:
    """The size that a formula stands for. For None it is a new one, which depends on data."""
    environment = fake_mode().shape_env
    if term is None:
        size = environment.create_unbacked_symint()
        torch.fx.experimental.symbolic_shapes._constrain_range_for_size(size)
        return size
    term = environment.replace(sympy.sympify(term))
    if term.is_Integer:
        return int(term)
    hint = term.xreplace(environment.backed_var_to_val)
    return environment.create_symintnode(term, hint=int(hint) if hint.is_Integer else None)


def new_input(dtype: torch.dtype, device: torch.device, terms: Sequence[Any]) -> torch.Tensor:
    """A tensor that comes from a new placeholder, at the graph's end."""
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        x = torch.empty([number_for(term) for term in terms], dtype=dtype, device=device)
    fake_mode().shape_env.pending_fresh_unbacked_symbols.clear()
    proxy = Proxy(graph().create_node("placeholder", "given"), _tracer())
    with torch._C.DisableTorchFunction():
        return proxy_tensor.track_tensor_tree(x, proxy, constant=None, tracer=_tracer())


def node_of(x: torch.Tensor) -> Node:
    slot = _tracer().tensor_tracker.get(x)
    return slot.proxy.node if slot else _tracer().create_arg(x)


def without_contents(x: torch.Tensor) -> Any:
    """An alias whose elements no trace can read. The fake of a constant holds them, or is given them after capture."""
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        alias: Any = x.detach()
    alias.constant = None
    return alias


def held_by(node: Node) -> Any:
    """The tensor or number of a node, to compute with."""
    if node.op == "get_attr":
        return torch.fx.graph_module._get_attr(_tracer().root, str(node.target))
    value: Any = node.meta["val"]
    proxy, tracer = Proxy(node, _tracer()), _tracer()
    if isinstance(value, FakeTensor):
        value = without_contents(value)
        with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
            proxy_tensor.track_tensor(value, proxy, constant=None, tracer=tracer)
    elif isinstance(value, symbols.Symbolic):
        proxy_tensor.set_proxy_slot(value, _tracer(), proxy_tensor.thunkify(_tracer(), lambda: proxy))
    return value


def fake_of(node: Node) -> Any:
    """As `meta["val"]`, which a constant's node may lack."""
    if node.op != "get_attr":
        return node.meta.get("val")
    return fake_mode().from_tensor(held_by(node), static_shapes=True)


def copied_before(user: Node, node: Node) -> Node:
    with user.graph.inserting_before(user):
        copy = user.graph.call_function(torch.ops.aten.clone.default, (node,))
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        copy.meta = {key: x for key, x in user.meta.items() if key != "unbacked_bindings"}
        copy.meta["val"] = fake_of(node).clone()
    return copy


def changes_layout(node: Node) -> bool:
    """As `unsqueeze_` does."""
    return torch.Tag.inplace_view in getattr(node.target, "tags", ()) and node.target != torch.ops.aten.detach_.default


def as_a_program(module: GraphModule) -> ExportedProgram:
    """It takes a flat tuple, and returns one."""

    def argument(node: Node) -> Any:
        is_a_tensor = isinstance(node.meta["val"], torch.Tensor)
        return (signatures.TensorArgument if is_a_tensor else signatures.SymIntArgument)(node.name)

    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().all_input_nodes
    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(signatures.InputKind.USER_INPUT, argument(x), None) for x in inputs],
        [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument(x), None) for x in outputs],
    )
    structures = pytree.tree_structure((tuple(inputs), {})), pytree.tree_structure(tuple(outputs))
    call = ModuleCallSignature([], [], *structures, [x.name for x in inputs])
    return ExportedProgram(
        module, module.graph, signature, {}, {}, [ModuleCallEntry("", call)], verifiers=[TrainingIRVerifier]
    )
