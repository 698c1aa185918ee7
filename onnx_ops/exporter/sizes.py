"""The dynamic sizes of a model's inputs, as the user declared them.

Each capture has symbols of its own. Here each size has one variable, which means the same in every capture.
"""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram

from onnx_ops.exporter import formulas, objects
from onnx_ops.exporter.torch_private import graphs, pytree, symbols

_LONGEST_CONDITION = 200  # characters
Values = Mapping[Any, int]  # by variable


@dataclasses.dataclass(frozen=True)
class Axis:
    """One dynamic size: an axis of a tensor, or an integer that is an input itself."""

    leaf: int  # its input's position among the leaves of the arguments
    axis: int | None
    dim: Any  # what `dynamic_shapes` says of it
    unnamed: str  # such as "x.shape[0]"

    @property
    def variable(self) -> Any:
        """Unlike capture's symbols, it may be 0."""
        return sympy.Symbol(f"input{self.leaf}_{self.axis}", integer=True, nonnegative=self.axis is not None or None)

    @property
    def label(self) -> str | None:
        return self.dim if isinstance(self.dim, str) else self.dim.__name__ if isinstance(self.dim, Dim) else None

    @property
    def declared_range(self) -> tuple[Any, Any]:
        low, high = getattr(self.dim, "min", None), getattr(self.dim, "max", None)
        least = -symbols.UNBOUNDED if self.axis is None else 0
        return least if low is None else low, symbols.UNBOUNDED if high is None else high

    def size_in(self, leaves: Sequence[Any]) -> Any:
        return leaves[self.leaf] if self.axis is None else leaves[self.leaf].shape[self.axis]


@dataclasses.dataclass(frozen=True)
class Sizes:
    axes: Sequence[Axis]
    example: Values

    @property
    def ranges(self) -> dict[Any, tuple[Any, Any]]:
        return {axis.variable: axis.declared_range for axis in self.axes}

    @property
    def natural_ranges(self) -> dict[Any, tuple[Any, Any]]:
        """Those that hold whatever the caller passes."""
        return {axis.variable: dataclasses.replace(axis, dim=None).declared_range for axis in self.axes}

    def declared(self) -> list[Any]:
        """The conditions that the user promised: ranges, equal names, and sizes that derive from another."""
        found = [condition for x, limits in self.ranges.items() for condition in within(x, *limits)]
        roots: dict[str | None, Any] = {}
        for axis in sorted((axis for axis in self.axes if axis.label), key=lambda axis: hasattr(axis.dim, "root")):
            if hasattr(axis.dim, "root"):
                root = roots.setdefault(axis.dim.root.__name__, solved(axis.dim.fn, axis.variable))
                found.append(sympy.Eq(axis.variable, axis.dim.fn(root)))
            else:
                found.append(sympy.Eq(axis.variable, roots.setdefault(axis.label, axis.variable)))
        return [condition for condition in found if condition is not sympy.true]

    def variables_in(self, leaves: Sequence[Any]) -> dict[Any, Any]:
        """For the fake arguments of one capture: what each of its symbols stands for."""
        terms = [(symbols.first_term_of(axis.size_in(leaves)), axis.variable) for axis in self.axes]
        found: dict[Any, Any] = {}
        for term, variable in sorted(terms, key=lambda pair: not pair[0].is_Symbol):
            if len(term.free_symbols) == 1 and not term.free_symbols & found.keys():
                (symbol,) = term.free_symbols
                found[symbol] = variable if term.is_Symbol else solved(sympy.Lambda(symbol, term), variable)
        return found

    def equations_in(self, leaves: Sequence[Any]) -> list[Any]:
        """For each size that capture has replaced by a number, or by a formula of the others."""
        variables = self.variables_in(leaves)
        equations = (sympy.Eq(x.variable, symbols.term_of(x.size_in(leaves)).xreplace(variables)) for x in self.axes)
        return [equation for equation in equations if equation is not sympy.true]

    def described(self, condition: Any) -> str:
        """In the user's names. Where one name would stand on both sides, the inputs tell the sizes apart."""
        used = [axis for axis in self.axes if axis.variable in condition.free_symbols]
        labels = [axis.label for axis in used]
        names = {x.variable: x.label if x.label and labels.count(x.label) == 1 else x.unnamed for x in used}
        return textwrap.shorten(formulas.as_python(condition, names), _LONGEST_CONDITION, placeholder=" ...")


def is_a_variable(symbol: Any) -> bool:
    return symbol.name.startswith("input")


def within(term: Any, low: Any, high: Any) -> Iterator[Any]:
    bounds = [term >= low] * math.isfinite(float(low)) + [term <= high] * math.isfinite(float(high))
    return (condition for condition in bounds if condition is not sympy.true)


def solved(linear: Any, result: Any) -> Any:
    """The integer for which a function such as `2 * n + 1` gives this result."""
    offset = linear(sympy.Integer(0))
    return symbols.functions.FloorDiv(result - offset, linear(sympy.Integer(1)) - offset)


def of_program(program: ExportedProgram, dynamic_shapes: Any) -> Sizes:
    """`dynamic_shapes` only names the sizes of a program that is already captured."""
    inputs, declared = graphs.user_inputs(program), [axes for _, axes in symbols.declared_axes(dynamic_shapes)]
    axes, example = [], {}
    for leaf, node in enumerate(inputs):
        fake = node.meta.get("val")
        dims: dict[Any, Any] = declared[leaf] if len(declared) == len(inputs) else {}
        for place, size in enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and symbols.term_of(size).free_symbols:
                axes.append(axis := Axis(leaf, place, dims.get(place), _unnamed(node.name, place)))
                example[axis.variable] = size.node.hint or 2
    return Sizes(axes, example)


def _unnamed(input: str, axis: int | None) -> str:
    return input if axis is None else f"{input}.shape[{axis}]"


class Example:
    """The example's arguments, which can be given other sizes."""

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, names: Any = None) -> None:
        """`names` are those of the inputs."""
        self.packaging = objects.Packaging((args, kwargs))
        args, kwargs = made_distinct(*objects.opened((args, kwargs)))
        self.args, self.kwargs, self._model, self._shapes = args, kwargs, model, dynamic_shapes
        self.leaves, self._structure = pytree.tree_flatten((args, kwargs))
        # An integer has no identity by which to find it again, so a mark stands in for it.
        self._marks = [object() if type(x) is int else x for x in self.leaves]
        self._positions = {id(mark): position for position, mark in enumerate(self._marks)}
        axes: list[Axis] = []
        self._mapped(lambda path, leaf, said: axes.extend(self._axes(path, leaf, said, names or ())))
        axes.sort(key=lambda axis: (axis.leaf, axis.axis or 0))
        self.sizes = Sizes(axes, {axis.variable: axis.size_in(self.leaves) for axis in axes})

    def _mapped(self, change: Any) -> Any:
        if not self._shapes:
            return None
        args, kwargs = pytree.tree_unflatten(self._marks, self._structure)

        def by_position(path: Any, mark: Any, said: Any) -> Any:
            return change(path, self._positions.get(id(mark)), said)

        return symbols.map_dynamic_shapes(by_position, self._model, args, kwargs, self._shapes)

    def _axes(self, path: Any, leaf: int | None, said: Any, names: Sequence[str]) -> list[Axis]:
        given = None if leaf is None else self.leaves[leaf]
        if leaf is None or not isinstance(given, torch.Tensor | int):
            return []
        position = sum(isinstance(x, torch.Tensor) for x in self.leaves[:leaf])
        name = objects.name_of(path)
        if not isinstance(given, torch.Tensor):
            return [Axis(leaf, None, said, name)] if symbols.is_dynamic(said) else []
        name = names[position] if position < len(names) else name
        if not isinstance(said, dict | list | tuple | None):
            raise ValueError(f"dynamic_shapes must give a dict of axes for {name}, and not {said!r}")
        dims = {axis: dim for axis, dim in symbols.by_axis(said).items() if symbols.is_dynamic(dim)}
        if outside := [axis for axis in dims if not -given.ndim <= axis < given.ndim]:
            raise ValueError(f"dynamic_shapes names axis {outside[0]} of {name}, which has {given.ndim} axes")
        return [Axis(leaf, axis % given.ndim, dim, _unnamed(name, axis)) for axis, dim in dims.items()]

    def with_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """The leaves, with these in place of the tensors and the dynamic integers."""
        dynamic, coming = {axis.leaf for axis in self.sizes.axes}, iter(inputs)
        return [
            next(coming) if isinstance(x, torch.Tensor) or leaf in dynamic else x for leaf, x in enumerate(self.leaves)
        ]

    def resized(self, values: Values) -> tuple[Any, Any]:
        """Capture reads no data, so tensors of other sizes are left uninitialised."""
        leaves = list(self.leaves)
        for leaf, given in enumerate(leaves):
            shape = self._shape(leaf, values)
            if isinstance(given, torch.Tensor) and shape != given.shape:
                leaves[leaf] = given.new_empty(shape).requires_grad_(given.requires_grad)
        for axis in self.sizes.axes:
            leaves[axis.leaf] = values[axis.variable] if axis.axis is None else leaves[axis.leaf]
        return pytree.tree_unflatten(leaves, self._structure)

    def _shape(self, leaf: int, values: Values) -> tuple[int, ...]:
        changed = {axis.axis: values[axis.variable] for axis in self.sizes.axes if axis.leaf == leaf}
        return tuple(changed.get(axis, size) for axis, size in enumerate(getattr(self.leaves[leaf], "shape", ())))

    def elements(self, values: Values) -> int:
        """Of the largest tensor that `resized` would make."""
        changed = {axis.leaf for axis in self.sizes.axes if values[axis.variable] != self.sizes.example[axis.variable]}
        return max((math.prod(self._shape(leaf, values)) for leaf in changed), default=0)

    def dynamic_shapes(self, values: Values) -> Any:
        """For capture. It may fix any size, as the file checks that. It takes symbols for positive, so 0 is static."""

        def for_capture(axis: Axis) -> Any:
            is_empty = axis.axis is not None and not values[axis.variable]
            low, high = axis.declared_range
            has_a_range = axis.axis is not None and low < high and any(True for _ in within(axis.variable, low, high))
            if has_a_range and not is_empty:
                return Dim(str(axis.variable), min=int(low), max=int(high) if math.isfinite(float(high)) else None)
            return None if is_empty else Dim.AUTO

        def of_a_leaf(_: Any, leaf: int | None, __: Any) -> Any:
            dims = {axis.axis: for_capture(axis) for axis in self.sizes.axes if axis.leaf == leaf}
            return dims.get(None, dims or None)

        return self._mapped(of_a_leaf)


def made_distinct(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Capture would make one input of a tensor that the example passes twice."""
    seen: set[int] = set()

    def distinct(x: torch.Tensor) -> torch.Tensor:
        is_repeated = id(x) in seen
        seen.add(id(x))
        return x.detach().clone().requires_grad_(x.requires_grad) if is_repeated else x

    return pytree.tree_map_only(torch.Tensor, distinct, (args, kwargs))
