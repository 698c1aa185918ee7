"""Random programs against eager PyTorch, with a random set of strategies forced wherever they are valid."""

import dataclasses
import functools
import os

import onnx
import onnxscript.optimizer
import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st

from onnx_ops import runtime
from onnx_ops.errors import UnsupportedError
from onnx_ops.lowering.choice import watched
from onnx_ops.targets import Strategy
from opinfo.backends import BACKENDS
from opinfo.routes import Direct
from tests import families
from tests.dice import Dice
from tests.helpers import OPENVINO, TVM
from tests.nan_safety import assert_no_nan_in_spinning_scatters

EXAMPLES = int(os.environ.get("ONNX_OPS_EXAMPLES", 50))


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Declaring(Direct):
    """Some arguments are constants. Dynamic sizes, which may turn out 0 or 1, stand beside static ones."""

    def __init__(self, dice, run):
        super().__init__(dice.settings, dice.is_dynamic, run)
        style = dice.pick(["apart", "apart", "by value", "mixed"])
        self.is_constant = lambda name: dice.has_constants and dice.flip()

        @functools.cache
        def dim(name, axis, size):
            if not dice.is_dynamic or (style == "mixed" and dice.flip()):
                return size
            return f"n{size}" if style == "by value" else f"{name}_{axis}"

        self.dim = dim


def eager(function, args, kwargs):
    if function is torch.index_reduce and args[0].dtype == torch.bfloat16:  # PyTorch's own product fails an assertion
        wide = [x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in args]
        return function(*wide, **kwargs).bfloat16()
    return function(*args, **kwargs)


def is_beyond_webgpu(function, kwargs, dice):
    """As docs/guides/webgpu.md lists them."""
    is_a_product = function is torch.ops.aten._grouped_mm.default
    return is_a_product or (function is torch.unique and "dim" in kwargs and dice.is_dynamic)


def check_family(family, dice, run):
    function, args, kwargs = family(dice)
    note(f"{function} {args} {kwargs} {dice.settings.target.name} {sorted(x.value for x in dice.settings.forced)}")
    want = eager(function, args, kwargs)
    if dice.engine:
        assume(all(x.numel() for x in torch.utils._pytree.tree_leaves((args, want)) if isinstance(x, torch.Tensor)))
    mode = Declaring(dice, run)
    with watched() as choices:
        try:
            got = mode(lambda x: function(x, *args[1:], **kwargs), args[0])
        except UnsupportedError:
            assume(not (dice.settings.target.name == "webgpu" and is_beyond_webgpu(function, kwargs, dice)))
            raise
    assert mode.calls
    torch.testing.assert_close(got, want, equal_nan=True)
    if family in (families.index, families.masked, families.views) and want.is_floating_point() and not dice.engine:
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())
    for choice in choices:
        assert choice.taken in dice.settings.forced or dice.settings.forced.isdisjoint(choice.valid)
    return {choice.taken for choice in choices}


def test_every_family_matches_eager_and_every_strategy_is_taken(provider, subtests):
    taken = set()

    def check(family, dice, sought=None):
        def run(model, feed):
            assume(sought is None or any(choice.taken in sought for choice in choices))  # as running is slow
            onnx.checker.check_model(model, full_check=True)
            if dice.int(0, 3) == 3 and not model.functions:  # which it would inline
                model = onnxscript.optimizer.optimize(model)
            note(onnx.printer.to_text(model))
            assert_no_nan_in_spinning_scatters(model, feed)
            if model.functions and provider == "cpu" and dice.int(0, 2) == 2:  # the bodies, in place of the kernels
                return runtime.run(runtime.session(model.SerializeToString(), threads=2), feed)
            # WebGPU's graphs are not for CUDA, whose TopK may swap ties.
            outputs, left_to_the_cpu = BACKENDS["cpu" if dice.settings.target.name == "webgpu" else provider](
                model, feed
            )
            assert not left_to_the_cpu or provider == "cuda"
            # The runtime keeps work on small constants on the CPU, and the other targets are not for CUDA.
            assert not left_to_the_cpu or dice.has_constants or dice.settings.target.name not in ("portable", "cuda")
            return outputs

        with watched() as choices:
            taken.update(check_family(family, dice, run))

    @seeded(EXAMPLES)
    @given(seed=st.integers(0, 2**32))
    def check_some(family, seed):
        check(family, Dice(seed))

    # Some strategies suit one program in a thousand, and the seeds change with Hypothesis's version.
    @seeded(5000)
    @given(seed=st.integers(0, 2**32))
    def check_until_all_are_taken(seed):
        if missing := set(Strategy) - taken:
            dice = Dice(seed)
            dice.settings = dataclasses.replace(dice.settings, forced=missing)
            check(dice.pick(families.FAMILIES), dice, missing)

    for family in families.FAMILIES:
        with subtests.test(family.__name__):
            check_some(family)
    check_until_all_are_taken()
    assert taken == set(Strategy)


@pytest.mark.parametrize("engine", [pytest.param("tvm", marks=TVM), pytest.param("openvino", marks=OPENVINO)])
@pytest.mark.parametrize("family", [family for family in families.FAMILIES if family is not families.products])
@seeded(EXAMPLES // 10)
@given(seed=st.sampled_from(range(EXAMPLES // 10)))  # drawn integers would depend on which modules are loaded
def test_other_engines_match_eager(family, engine, seed):
    """Static shapes and finite float32 values, as docs/guides/engines.md asks."""

    def run(model, feed):
        model = onnxscript.optimizer.optimize(model)
        note(onnx.printer.to_text(model))
        return BACKENDS[engine](model, feed)[0]

    dice = Dice(seed, engine=True)
    dice.settings = dataclasses.replace(dice.settings, wants_checks=False)
    check_family(family, dice, run)


@TVM
def test_tvm_takes_constant_offsets_along_a_later_axis():
    x, offsets = torch.randn(3, 2, 4), torch.tensor([0, 1, 4]).repeat(3, 2, 1)
    mode = Direct("portable", False, lambda model, feed: BACKENDS["tvm"](onnxscript.optimizer.optimize(model), feed)[0])
    mode.is_constant = lambda name: True
    program = functools.partial(torch.segment_reduce, reduce="min", offsets=offsets, axis=2)
    torch.testing.assert_close(mode(program, x), program(x))
