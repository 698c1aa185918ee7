"""Each fix, and the fault of stock export that it is for. Once that passes, the fix can go."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils import _pytree as pytree

from onnx_ops import runtime
from opinfo import arithmetic
from tests.helpers import INF, NAN, T, export, op_types, run

torch.manual_seed(0)
IDS = T([[2**62 + 1, -(2**53) - 1, 7], [2**24 + 1, 90_000_001, -1505]])
SMALL = T([1e-10, -1e-7, 1e-3, 0.5, 3.0, 0.0])
TAILS = T([-80.0, -20.0, -3.0, 0.3, 5.0, 9.0])
EDGES = T([0.0, -0.0, 1.0, -1.0, INF, -INF, NAN])
SPOILED = T([[1.0, NAN, 3.0], [2.0, INF, -INF], [0.0, 1.0, NAN], [4.0, 5.0, 1.0]])
FINE = randn(4, 8, dtype=torch.float64) * 1e-3
KEYS, KEPT = randn(2, 2, 3, 4), T([[True, False, True], [False] * 3])[:, None, None]

CASES = {
    "rounded division": (lambda x: (x.div(7, rounding_mode="trunc"), x.div(-x.flip(1), rounding_mode="floor")), IDS),
    "fmod": (lambda x: x.fmod(1504), IDS),
    "sum": (lambda x: (x.sum(), x.sum(1), x.sum(0, keepdim=True), x[:, :0].sum(1), (x > 0).sum(1)), IDS),
    "product": (lambda x: (x.prod(), x.prod(1)), T([[2**31 + 1, 2**30 + 3], [3, 1]])),
    "power": (lambda x: (x**3, 31 ** x.clamp(max=70), 2 ** (x % 63), x**x), T([2**20 + 1, 39, 62, 0])),
    "float remainder": (lambda x: (x % 0.1, x // 0.1, torch.div(x, -0.1, rounding_mode="floor")), T([1.0, 1e5, -0.7])),
    "atan2": (lambda x: torch.atan2(x[:, None], x), EDGES),
    "expm1": (torch.expm1, SMALL),
    "log1p": (torch.log1p, SMALL),
    "log2": (
        lambda x: (x.log2().floor(), x.log2().ceil(), x[100:].long().log2().floor()),
        2 ** torch.arange(-100.0, 60),
    ),
    "erfc": (lambda x: (x.erfc(), torch.special.erfcx(x.abs())), TAILS),
    "logsigmoid": (F.logsigmoid, TAILS),
    "logarithm of a sigmoid": (lambda x: x.sigmoid().log().clamp(max=-1), TAILS),
    "logaddexp": (lambda x: (torch.logaddexp(x * 9, x), torch.logaddexp2(x * 9, x * 9)), TAILS * 2),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), TAILS * 100),
    "signs": (lambda x: (x.sign(), x.angle(), x[:-1].signbit(), x.heaviside(x), x.logit(0.1)), EDGES),
    "extremes": (lambda x: (x.amax(1), x.min(0), x.max(), x.argmax(1), x.argmin(), x.norm(INF, dim=1)), SPOILED),
    "diagonal": (lambda x: (x.diagonal(), x[:2, :2].trace(), x.diagonal(-2)), SPOILED),
    "mean in a wider type": (lambda x: x.mean(0, dtype=torch.float64), T([1e8, 1.0, -1e8])),
    "clamp between an int and a float": (lambda x: x.clamp(0, 0.5), TAILS),
    "clamp of an infinity": (lambda x: (x.clamp_min(0), x.clamp_max(1.0), x.clamp(min=0)), EDGES),
    "two clamps of one value": (lambda x: (x.clamp(0.0, 1.0).relu(), x.clamp(2.0, 3.0).relu()), TAILS),
    "mask of bytes": (lambda x: torch.where((x > 0).byte(), x, -x), TAILS),
    "nearest": (lambda x: F.interpolate(x, (94, 3)), randn(1, 1, 750, 5)),
    "no keys": (lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), KEYS, KEPT),
    "no finite score": (lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask.float().log()), KEYS, KEPT),
    "batch norm in training": (lambda x: F.batch_norm(x, x[0] * 0, x[0] * 0 + 1, training=True), randn(5, 3)),
    "label smoothing": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), randn(3, 4), T([1, -100, 3])),
    "float64 norms": (lambda x: (F.layer_norm(x, (8,)), F.group_norm(x.view(2, 4, 4), 2)), FINE),
    "float64 activations": (
        lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.leaky_relu(x), F.selu(x)),
        FINE * 1e3,
    ),
    "float64 angles": (lambda x: (x.acos(), x.asin(), x.tan(), torch.atan2(x, -x), x.erf(), x.sinh()), FINE * 300),
}


def assert_exact(model, program, inputs, provider="cpu"):
    for got, want in zip(run(model, inputs, provider), pytree.tree_leaves(program(*inputs)), strict=True):
        rtol = {torch.float32: 2e-5, torch.float64: 1e-11}.get(want.dtype, 0)
        torch.testing.assert_close(got, want, rtol=rtol, atol=1e-37 * bool(rtol), equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_pytorchs(name, provider):
    program, *inputs = CASES[name]
    assert_exact(export(program, [tuple(inputs)], route="export", validate=False), program, inputs, provider)


@pytest.mark.long
@pytest.mark.xfail(reason="torchlib's translation is wrong")
@pytest.mark.parametrize("name", [x for x in CASES if x != "fmod" or runtime.version() < (1, 32)])  # which has it right
def test_stock_export_has_it_too(name):
    program, *inputs = CASES[name]
    assert_exact(export(program, [tuple(inputs)], route="stock"), program, inputs)


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_integer_reductions_at_any_size(target, provider):
    def program(x):
        return x.sum(0), x.amax(1), x.amin(1), x.int().amax(1), (x % 3).prod(0)

    runs = [(IDS,), (IDS[:0],), (T([[2**63 - 1, 2**63 - 2, -(2**63)]]),)]
    model = export(program, runs, target, "export")
    for inputs in runs:
        assert_exact(model, program, inputs, provider if target == "portable" else "cpu")


def test_nearest_resizing_picks_pytorchs_rows_at_every_size():
    def program(x, like):
        by_factor = (F.interpolate(x, scale_factor=factor) for factor in (3, 1.7, 2))
        return F.interpolate(x, like.shape), F.interpolate(x, like.shape, mode="nearest-exact"), *by_factor

    runs = [(randn(1, 2, a, a + 2), randn(b, b + 5)) for a, b in ((20, 7), (750, 94), (3, 123), (41, 41), (14, 46))]
    model = export(program, runs, route="export")
    for inputs in runs:
        assert_exact(model, program, inputs)
    assert op_types(model).count("Resize") == 1


def test_a_users_own_entry_wins():
    from onnxscript import opset18

    table = {torch.ops.aten.expm1.default: lambda x: opset18.Exp(x)}
    model = export(torch.expm1, [(SMALL,)], route="export", custom_translation_table=table, validate=False)
    assert op_types(model) == ["Exp"]


def test_an_older_opset_gets_the_same_fixes():
    def program(x):
        return x.expm1(), x[x > 9].mean()

    assert_exact(export(program, [(SMALL,)], route="export", opset_version=17), program, (SMALL,))


def test_a_determinant_beside_a_gradient():
    def program(points, cell):
        with torch.enable_grad():
            strain = torch.zeros(3, 3, requires_grad=True)
            (virial,) = torch.autograd.grad((points + points @ strain).sin().sum(), strain)
        return virial / torch.linalg.det(cell)

    inputs = torch.rand(5, 3), torch.eye(3) * 3 + torch.rand(3, 3)
    assert_exact(export(program, [inputs], route="export"), program, inputs)


@pytest.mark.parametrize("name, dtype", [("div.floor_rounding", "int64"), ("log1p", "float32"), ("amax", "float32")])
def test_the_sweep_of_opinfo(name, dtype):
    assert arithmetic.judged(name, dtype) == {arithmetic.RIGHT: ""}
