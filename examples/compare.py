"""Export a small graph network and a KV-cache step with PyTorch's translations and with onnx_ops, and run both."""

import logging
import timeit
import warnings

import onnxruntime
import torch

import onnx_ops


class GraphNetwork(torch.nn.Module):
    """Each node takes the mean of its neighbours' features."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x: torch.Tensor, source: torch.Tensor, destination: torch.Tensor) -> torch.Tensor:
        messages = self.linear(x)[source]
        return x.scatter_reduce(0, destination[:, None].expand_as(messages), messages, "mean", include_self=False)


class CacheStep(torch.nn.Module):
    """One token's keys go into the cache."""

    def forward(self, cache: torch.Tensor, position: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return cache.index_copy(2, position, keys)


def compare(model: torch.nn.Module, *inputs: torch.Tensor) -> None:
    print(type(model).__name__)
    with torch.no_grad():
        expected = model(*inputs).numpy()
    tables = {
        "PyTorch's translations": None,
        "onnx_ops": onnx_ops.translation_table(),
        'onnx_ops, target="cpu"': onnx_ops.translation_table(target="cpu"),
    }
    for name, table in tables.items():
        program = torch.onnx.export(model.eval(), inputs, custom_translation_table=table, verbose=False)
        assert program is not None
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
        error = abs(session.run(None, feed)[0] - expected).max()
        seconds = min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=10))  # noqa: B023
        print(f"  {name:24} error {error:<9.2g} {seconds * 1e3:7.1f} ms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    compare(GraphNetwork(), torch.randn(5000, 64), *torch.randint(5000, (2, 50_000)))
    compare(CacheStep(), torch.randn(2, 16, 2048, 128), torch.tensor([777]), torch.randn(2, 16, 1, 128))
