import gc

import pytest
import torch  # before onnxruntime, which then finds the CUDA libraries that torch loaded

# isort: split
import onnxruntime

from onnx_ops.exporter.torch_private.patches import remember_torchlib

remember_torchlib()
onnxruntime.set_default_logger_severity(4)
torch.set_num_threads(1)

HAS_CUDA = torch.cuda.is_available() and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU and onnxruntime-gpu")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked as long")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if config.getoption("--all") or not item.get_closest_marker("long")]


@pytest.fixture(scope="session", autouse=True)
def spare_the_collector():
    """Or it would walk all of torch and transformers many times in each export."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def provider(request):
    return request.param
