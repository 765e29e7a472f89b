import pytest


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    """vLLM's linear layers ask for their rank."""
    import vllm_on_cpu

    with vllm_on_cpu.engine():
        vllm_on_cpu.join_ranks(tmp_path_factory.mktemp("ranks") / "store")
