"""Real layers from PyTorch Geometric and transformers. They need the `models` extra."""

import pytest
import torch

from tests.helpers import MODELS, T, check, op_types
from tools import sweep
from tools.models import DecoderStep, TwoLayers

LAYERS = {
    "gcn": lambda nn: nn.GCNConv(8, 8),
    "sage_mean": lambda nn: nn.SAGEConv(8, 8),
    "sage_max": lambda nn: nn.SAGEConv(8, 8, aggr="max"),
    "gat": lambda nn: nn.GATConv(8, 4, heads=2, add_self_loops=False),  # self loops need `export`
    "gin": lambda nn: nn.GINConv(torch.nn.Linear(8, 8)),
}


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_graph_layers_at_other_sizes(name, target, provider):
    nn = pytest.importorskip("torch_geometric.nn", reason="needs the models extra")
    runs = [(torch.randn(n, 8), torch.randint(n, (2, edges))) for n, edges in ((20, 70), (3, 1), (900, 30_000))]
    model = check(TwoLayers(LAYERS[name](nn), LAYERS["sage_mean"](nn)).eval(), runs, target, provider)
    assert ("TopK" in op_types(model)) == (target == "cpu")


def test_a_decoder_step_on_a_static_cache_at_other_sizes(provider):
    pytest.importorskip("transformers", reason="needs the models extra")
    runs = [
        (torch.randint(1000, (batch, new)), T(filled), *(torch.randn(batch, 4, 32, 64) for _ in range(4)))
        for batch, new, filled in ((2, 3, 5), (3, 1, 31), (1, 9, 0))
    ]
    check(DecoderStep().eval(), runs, provider=provider)


def test_longformer_attention():
    transformers = pytest.importorskip("transformers", reason="needs the models extra")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LongformerConfig(vocab_size=50, attention_window=[4], **sizes)
    attention = transformers.LongformerModel(config).encoder.layer[0].attention.self.eval()

    def program(hidden):
        mask = torch.zeros(hidden.shape[:2])
        return attention(hidden, mask, is_index_masked=mask < 0, is_index_global_attn=mask > 0, is_global_attn=False)[0]

    check(program, [(torch.randn(2, 12, 16) * 30,)], route="export")


@MODELS
@pytest.mark.parametrize(
    "library, name",
    [
        *(("PyTorch Geometric", name) for name in ("GATConv", "HypergraphConv", "RGCNConv", "SortAggregation")),
        pytest.param(
            "PyTorch Geometric",
            "Set2Set",
            marks=pytest.mark.xfail(
                torch.__version__ < "2.12", reason="its respelled capture fails on 2.11", strict=False
            ),
        ),
        *(pytest.param("transformers", name, marks=pytest.mark.long) for name in ("Mixtral", "LLaVA", "T5 encoder")),
        *(("Points", name) for name in sweep.models("Points")),
    ],
)
def test_models_export_as_they_are(library, name):
    assert sweep.outcome(library, name, "portable") == sweep.OK
