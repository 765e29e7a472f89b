import pytest

import libattn

NO_GPU = "needs a CUDA GPU, and CUDA builds of PyTorch and libattn"


def pytest_collection_modifyitems(items):
    """Skips by a mark where it can, which pytest reports once for each file."""
    for item in items:
        if "[cuda" in item.name and not libattn.device_count("cuda"):
            item.add_marker(pytest.mark.skip(NO_GPU))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A PyTorch device that libattn serves."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not (torch.cuda.is_available() and libattn.device_count("cuda")):
        pytest.skip(NO_GPU)
    torch.manual_seed(0)
    return request.param


@pytest.fixture(scope="session")
def cpu():
    return libattn.Backend("cpu", threads=2)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small pretrained model."""
    hub = pytest.importorskip("huggingface_hub")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"needs {name}: {type(error).__name__}")


@pytest.fixture
def memory_for_batching(monkeypatch):
    """On the CPU, transformers finds no free memory unless psutil is installed."""
    pytest.importorskip("transformers", minversion="5")
    handler = "transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler"
    monkeypatch.setattr(f"{handler}.get_available_memory", lambda _: 1 << 31)
