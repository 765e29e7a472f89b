"""The device of a vLLM worker."""

import torch
from vllm.platforms import current_platform


def current_device() -> torch.device:
    if current_platform.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(current_platform.device_type)
