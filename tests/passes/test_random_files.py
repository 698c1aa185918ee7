"""Random programs through PyTorch's own exporters and then `optimize`, and random chains of writes through views."""

import os

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import onnx_ops
from onnx_ops import runtime
from onnx_ops.exporter.arrays import to_array
from tests import families
from tests.dice import Dice
from tests.helpers import ALL, NEWEST_OPSET, assert_matches, export, optimized, run, scatter_count
from tests.lowering.test_random_programs import seeded
from tests.nan_safety import assert_no_nan_in_spinning_scatters

EXAMPLES = int(os.environ.get("ONNX_OPS_FILES", 2))
INDEXING = [
    getattr(families, name) for name in ("index", "index_put", "along_dim", "elements", "whole_rows", "masked", "views")
]


def as_program(function, args, kwargs):
    """A function of the call's tensors. One that was expanded is expanded in the graph."""
    leaves, structure = pytree.tree_flatten(args)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    small = [x[tuple(slice(None if stride else 1) for stride in x.stride())].clone() for x in tensors]

    def program(*given):
        whole = iter(
            x if x.shape == like.shape else x.expand(like.shape) for x, like in zip(given, tensors, strict=True)
        )
        filled = [next(whole) if isinstance(x, torch.Tensor) else x for x in leaves]
        return function(*pytree.tree_unflatten(filled, structure), **kwargs)

    return program, tuple(small)


def forget_sizes(model, dice):
    del model.graph.value_info[:]
    for entry in (*model.graph.input, *model.graph.output):
        for dim in entry.type.tensor_type.shape.dim:
            if dice.flip():
                dim.Clear()


def suits_cuda(model, inputs):
    """A node that was left alone may fail there, never return, or let another of its repeats win."""
    if any(finding.kind in ("nan", "fails", "duplicates") for finding in onnx_ops.check(model, provider="cuda")):
        return False
    assert_no_nan_in_spinning_scatters(model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)})
    return True


def check_optimized(program, inputs, dice, provider):
    """Where the stock file runs at all, the optimized one gives the same, or else what PyTorch gives."""
    options = dice.pick([{"route": "stock"}, {"route": "legacy", "opset_version": dice.pick([11, 13, 16, 18])}])
    try:
        if not all(x.numel() for x in (*inputs, *pytree.tree_leaves(program(*inputs)))):
            options = {"route": "stock"}  # the old exporter divides by zero
        model = export(program, [inputs], **options)
        theirs = run(model, inputs, threads=1)
        if dice.is_dynamic:
            forget_sizes(model, dice)
        runtime.session(model.SerializeToString(), provider)  # with sizes unknown, 1.30 fails on some Reshapes
    except Exception:
        assume(False)
    has_kernels = dice.settings.has_kernels
    before = onnx_ops.check(model, target=dice.settings)
    result = optimized(model, must_change=any(finding.mended for finding in before), target=dice.settings)
    after = onnx_ops.check(result, target=dice.settings)
    assert not [finding for finding in after if finding.mended]
    assert {finding.kind for finding in before if not finding.mended} <= {
        "sharing",
        "unfused",
        *(x.kind for x in after),
    }
    on_a_cpu = onnx_ops.check(model, target=dice.settings, provider="cpu")  # which must run a GPU's graphs too
    mends_a_fault = any(x.kind in ("race", "nan", "fails", "refused") and x.mended for x in (*before, *on_a_cpu))
    assert mends_a_fault or scatter_count(result) <= scatter_count(model)
    assume(provider == "cpu" or suits_cuda(result, inputs))
    ours = run(result, inputs, provider, kernels=has_kernels)
    note(f"{options} {dice.settings.target.name} {[node.op_type for node in model.graph.node]}")
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:  # ONNX Runtime drops a NaN that both the specification and PyTorch keep
        assert any(x.isnan().any() or (x == 0).any() for x in inputs)
        assert_matches(result, program, [inputs], provider)


@pytest.mark.parametrize("family", INDEXING)
@seeded(EXAMPLES)
@given(seed=st.integers(0, 2**32))
def test_optimized_files_keep_their_answers(family, provider, seed):
    dice = Dice(seed)
    call = family(dice)
    note(call)
    check_optimized(*as_program(*call), dice, provider)


def chain(dice):
    """Reads and writes of random views of one tensor. Writes often keep to one axis, so that they can be joined."""
    shape = [dice.pick([1, 3, 4, 6]) for _ in range(dice.int(1, 3))] + [dice.pick([2, 9, 40])]
    x, favourite, steps, inputs = torch.randn(shape), dice.int(0, len(shape) - 1), [], []

    def cut(length):
        start = dice.int(0, length - 1)
        return dice.pick([start, start - length, slice(start, dice.int(start + 1, length), dice.pick([1, 1, 2]))])

    def key():
        return tuple(cut(n) if axis == favourite or dice.int(0, 4) == 4 else ALL for axis, n in enumerate(shape))

    for _ in range(dice.int(1, 4)):
        view = x[written := key()]
        how = dice.pick(["assign", "scale", "index", "index_copy", "scatter"] if view.ndim else ["assign"])
        dim = dice.int(0, max(view.ndim - 1, 0))
        length = view.shape[dim] if view.ndim else 1
        positions = torch.randperm(length)[: dice.int(1, 2)]
        source = view if how in ("assign", "scale") else view.index_select(dim, positions)
        inputs += [positions - length * (how == "index" and dice.flip()), torch.randn(source.shape)]
        steps.append((written, how, dim, dice.pick([key(), written])))

    def program(x, *given):
        x, reads = x.clone(), []
        for (written, how, dim, read), positions, values in zip(steps, given[::2], given[1::2], strict=True):
            if how == "assign":
                x[written] = values
            elif how == "scale":
                x[written] *= values
            elif how == "index":
                x[written][(ALL,) * dim + (positions,)] = values
            elif how == "index_copy":
                x[written].index_copy_(dim, positions, values)
            else:
                index = positions.view(-1, *[1] * (values.ndim - dim - 1)).expand_as(values)
                x[written].scatter_(dim, index, values)
            reads.append(x[read] * 2)
        return x, *reads

    note(f"{shape} {steps}")
    return program, (x, *inputs)


@pytest.mark.long
@seeded(4 * EXAMPLES)
@given(seed=st.integers(0, 2**32))
def test_chains_of_writes_through_views(provider, seed):
    dice = Dice(seed)
    program, inputs = chain(dice)
    if dice.flip():
        return check_optimized(program, inputs, dice, provider)
    axes = {axis: torch.export.Dim.AUTO for axis in range(inputs[0].ndim) if dice.is_dynamic and dice.flip()}
    options = {"dynamic_shapes": ((axes, *[None] * (len(inputs) - 1)),), "opset_version": dice.pick([18, NEWEST_OPSET])}
    is_untraceable = axes and torch.__version__ < "2.12"  # which gives each slice of a dynamic axis an unknown size
    route = "export" if dice.settings.has_kernels or is_untraceable else dice.pick(["table", "export"])
    assert_matches(export(program, [inputs], dice.settings, route, **options), program, [inputs], provider)
