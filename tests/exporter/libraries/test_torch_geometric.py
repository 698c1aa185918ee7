"""Graph objects as arguments and results."""

import pytest
import torch
from torch import randint, randn
from torch.export import Dim

import onnx_ops

geometric = pytest.importorskip("torch_geometric", reason="needs the models extra")
Data, Batch, HeteroData = geometric.data.Data, geometric.data.Batch, geometric.data.HeteroData


def graph(nodes, edges):
    return Data(x=randn(nodes, 4), edge_index=randint(nodes, (2, edges)), num_nodes=nodes, name="kept as it is")


def papers(count):
    data = HeteroData()
    data["paper"].x, data["author"].x = randn(count, 4), randn(count + 2, 4)
    data["author", "writes", "paper"].edge_index = randint(count, (2, 3 * count))
    data["paper", "by", "author"].edge_index = randint(count, (2, 2 * count))
    return data


def names(values):
    return [x.name for x in values]


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = geometric.nn.SAGEConv(4, 3)

    def forward(self, data):
        data.x = self.layer(data.x, data.edge_index) / data.num_nodes
        return Data(mean=geometric.nn.global_mean_pool(data.x, data.batch, data.num_graphs), x=data.x)


def test_a_batch_of_any_number_of_graphs():
    runs = [(Batch.from_data_list([graph(n, 2 * n + 1) for n in sizes]),) for sizes in ((5, 4), (3, 9, 2, 7), (6,))]
    model, before = Pooled().eval(), runs[0][0].x.clone()
    program = onnx_ops.export(model, runs[0], dynamic_shapes={"data": Dim.DYNAMIC}, verbose=False)
    assert names(program.model.graph.inputs) == [f"data_{x}" for x in ("batch", "edge_index", "ptr", "x")]
    assert torch.equal(runs[0][0].x, before)
    assert onnx_ops.verify(model, program, runs, runs=1)


def test_only_some_attributes_are_dynamic():
    def degrees(data, scale):
        return geometric.utils.degree(data.edge_index[0], data.num_nodes) * scale

    shapes = {"edge_index": {1: "edges"}}, None
    program = onnx_ops.export(degrees, (graph(5, 9), randn(1)), dynamic_shapes=shapes, verbose=False)
    assert [str(x.shape) for x in program.model.graph.inputs] == ["[2,edges]", "[5,4]", "[1]"]
    assert onnx_ops.verify(degrees, program, [(graph(5, 2), randn(1))], runs=1)


@pytest.mark.filterwarnings("ignore::onnx_ops.LimitedExportWarning")
def test_a_number_of_nodes_that_no_tensor_tells_is_an_input():
    def degrees(data):
        return geometric.utils.degree(data.edge_index[0], data.num_nodes)

    runs = [(Data(edge_index=randint(n, (2, 2 * n + 1)), num_nodes=n),) for n in (4, 11)]
    program = onnx_ops.export(degrees, runs[0], dynamic_shapes=(Dim.DYNAMIC,), verbose=False)
    assert onnx_ops.verify(degrees, program, runs, runs=1)


def test_tensors_within_an_attribute_are_inputs():
    def program(data):
        return data.levels[0].sum(0) + data.levels[1]

    runs = [(Data(levels=[randn(n, 2), randn(n + 1, 2)]),) for n in (3, 6)]
    exported = onnx_ops.export(program, runs[0], dynamic_shapes=(Dim.DYNAMIC,), verbose=False)
    assert names(exported.model.graph.inputs) == ["data_levels_0", "data_levels_1"]
    assert onnx_ops.verify(program, exported, runs, runs=1)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = geometric.nn.SAGEConv(4, 3)

    def forward(self, x, edge_index):
        return self.layer(x, edge_index).relu()


def test_a_heterogeneous_graph_as_an_object_and_as_dicts():
    model, runs = geometric.nn.to_hetero(Layer(), papers(4).metadata()).eval(), [papers(4), papers(9)]

    def of_an_object(data):
        return model(data.x_dict, data.edge_index_dict)

    program = onnx_ops.export(of_an_object, (runs[0],), dynamic_shapes=(Dim.AUTO,), verbose=False)
    assert "data_author_writes_paper_edge_index" in names(program.model.graph.inputs)
    assert onnx_ops.verify(of_an_object, program, [(x,) for x in runs], runs=1)
    dicts = [(x.x_dict, x.edge_index_dict) for x in runs]
    shapes = tuple({key: {axis: Dim.DYNAMIC} for key in given} for axis, given in enumerate(dicts[0]))
    program = onnx_ops.export(model, dicts[0], dynamic_shapes=shapes, verbose=False)
    assert onnx_ops.verify(model, program, dicts, runs=1)
