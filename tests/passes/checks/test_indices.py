"""An index that PyTorch rejects fails the run, before any node that a GPU would not stop is given it."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import randn

import onnx_ops
from onnx_ops.graph.nodes import CHECK
from tests.helpers import T, assert_matches, assign, check_names, export, op_types, run

X, GOOD = randn(5, 4), T([0, 3, 1])


def spread(index):
    return index[:, None].expand(-1, 4)


WRAPPING = {
    "index": lambda x, i: x[i],
    "assignment": lambda x, i: assign(x, i, x[:3] * 2),
    "accumulation": lambda x, i: x.index_put((i,), x[:3], accumulate=True),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "two in turn": lambda x, i: x[i][T([2, 0, 1, 1, 0])[i]],
}
STRICT = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, spread(i)),
    "index_add": lambda x, i: x.index_add(0, i, x[i.abs() % 2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "scatter": lambda x, i: x.scatter(0, spread(i), x[:3]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, spread(i), x[:3], "mean"),
    "embedding_bag": lambda x, i: F.embedding_bag(i, x, T([0, 1])),
    "one_hot": lambda x, i: F.one_hot(i, 5) * x[:, 0],
    "cross_entropy": lambda x, i: F.cross_entropy(x.t()[:3], i),
}


def assert_only_a_check_fails(model, inputs, provider, kernels=False):
    """The CPU goes first. Its operators would raise an error of their own, if one of them met the index."""
    for where in dict.fromkeys(("cpu", provider)):
        with pytest.raises(Exception, match=r"Reshape node.*(an index is|Class values|class)"):
            run(model, inputs, where, kernels=kernels)


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", WRAPPING | STRICT)
def test_a_bad_index_fails_with_the_cause(name, kernels, provider):
    program = (WRAPPING | STRICT)[name]
    model = export(program, [(X, GOOD)], route="export", kernels=kernels)
    assert_matches(model, program, [(X, GOOD), *[(X, T([0, -1, 2]))] * (name in WRAPPING)], provider)
    for bad in (5, -6, 2**40, *[-1] * (name in STRICT)):
        assert_only_a_check_fails(model, (X, T([0, bad, 2])), provider, kernels)


@pytest.mark.parametrize("route, target", [("table", "portable"), ("table", "cuda"), ("export", "cuda")])
def test_at_dynamic_sizes_and_through_the_table(route, target, provider):
    def program(x, i):
        return x.index_add(0, i, x[i] * 2)

    runs = [(X, GOOD), (X[:2], T([1, 0])), (X[:0], GOOD[:0])]
    assert_matches(model := export(program, runs, target, route), program, runs, provider)
    for inputs in ((X[:2], GOOD), (X, -GOOD), (X[:0], T([0]))):
        assert_only_a_check_fails(model, inputs, provider)


def test_the_cpu_target_checks_only_what_its_operators_do_not():
    model = export(lambda x, i: (x[i + 0], x.index_select(0, i * 1)), [(X, GOOD)], "cpu", "export")
    assert [name.partition(" (")[0] for name in check_names(model)] == ["aten::index_select: an index is negative"]
    for bad in (-1, 5):
        with pytest.raises(Exception, match=r"negative|out of data bounds"):
            run(model, (X, T([0, bad, 2])))


def test_layers_that_share_their_edges_check_them_once():
    def program(x, edges):
        for _ in range(3):
            x = torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0])).relu()
        return x

    runs = [(X, torch.randint(5, (2, 9))), (X[:3], torch.randint(3, (2, 4)))]
    assert len(check_names(export(program, runs, route="export"))) == 1


@pytest.mark.parametrize("runs", [[(X, T([[0, -5], [4, 0]]))], [(X, T([[0, -5], [4, 0]])), (X[:3], T([[2], [2]]))]])
def test_the_rows_of_an_edge_list_share_a_check_and_keep_their_own_ranges(runs, provider):
    def program(x, edges):
        return x.index_add(0, edges[1], x[edges[0]])

    assert_matches(model := export(program, runs, route="export"), program, runs, provider)
    assert len(check_names(model)) == 1
    for edges in ([[0, 1], [-1, 0]], [[0, -6], [1, 0]], [[5, 1], [1, 0]], [[0, 1], [1, 5]]):
        assert_only_a_check_fails(model, (X, T(edges)), provider)


def test_an_index_that_is_in_range_by_construction_is_not_checked():
    def program(x):
        picks = x[:, 0].argsort(), x[:, 0].topk(2).indices, (x[:, 0] > 0).nonzero()[:, 0], torch.arange(x.shape[0])
        return [x.index_select(0, index) for index in picks]

    model = export(program, [(X,), (X[:3],)], route="export")
    assert not [name for name in check_names(model) if "an index" in name]


def test_the_host_waits_for_the_device_once():
    def program(x, i, j):
        assert (j != 4).all()
        return x[i][j].index_add(0, (x[:3, 0] * 0).long() + i % 2 + j, x[:3])

    model = export(program, [(X, GOOD, T([1, 0, 1]))], "cuda", "export")
    makers = {name: node for node in model.graph.node for name in node.output}

    def tensors_read_on_the_host(name):
        node = makers[name]
        if node.op_type == "Shape":
            source = makers[node.input[0]]
            return set() if source.doc_string == CHECK else {source.name}
        assert node.op_type == "Mul"
        return set().union(*map(tensors_read_on_the_host, node.input))

    checks = [node for node in model.graph.node if node.doc_string == CHECK]
    assert len(checks) >= 4 and len(set().union(*(tensors_read_on_the_host(x.input[1]) for x in checks))) == 1


@pytest.mark.parametrize("route", ["table", "export", "optimize"])
def test_checks_can_be_left_out(route):
    program = STRICT["index_select"]
    if route == "optimize":
        checked = export(program, [(X, GOOD)], route="export")
        model = onnx_ops.optimize(checked, checks=False)
    else:
        model = export(program, [(X, GOOD)], onnx_ops.targets.resolve("portable", checks=False), route)
    assert not check_names(model) and "ReduceSum" not in op_types(model)
    torch.testing.assert_close(run(model, (X, T([0, -1, 2])))[0], X[[0, -1, 2]])


def test_optimize_checks_the_indices_of_a_file_that_it_rewrites(provider):
    def program(x, i):
        return x.index_put((i % 2,), x[i], accumulate=True)

    stock = export(program, [(X, GOOD)], route="stock")
    model = onnx_ops.optimize(copy.deepcopy(stock))
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model, (X, -GOOD), provider)[0], program(X, -GOOD), atol=1e-6)
    assert_only_a_check_fails(model, (X, T([0, 5, 2])), provider)


@pytest.mark.parametrize("reduce", [torch.max, torch.argmin, lambda x: x.amax(0), lambda x: x.long().min(0).values])
def test_the_extreme_of_nothing_is_an_error(reduce):
    model = export(lambda x: reduce(x[x > 0]), [(X,)], route="export")
    with pytest.raises(Exception, match="not empty"):
        run(model, (-X.abs(),))
