"""vLLM's kernels for Gated DeltaNet and KDA. None of them includes the convolution."""

import functools
from typing import Any

import torch
import vllm_package
from peer_inputs import Layers, filled, integers, layers_for, normal, offsets

DIM = 128


def _triton_kernels(module: str) -> Any:
    return vllm_package.load(f"third_party.flash_linear_attention.ops.{module}")


def _states(slots: int, heads: int) -> torch.Tensor:
    return normal(slots, heads, DIM, DIM, dtype=torch.float32)


def _stored_states(requests: int, slots: int, heads: int) -> tuple[list[Any], torch.Tensor]:
    """Each layer's states, and the slots that are in use. To these kernels slot 0 is padding."""
    layers = layers_for(requests * heads * DIM * DIM * 4)
    return [_states(1 + slots, heads) for _ in range(layers)], integers(range(1, 1 + slots))


def _raw_gates(tokens: int, heads: int) -> dict[str, torch.Tensor]:
    weights = {name: normal(heads, dtype=torch.float32) for name in ("A_log", "dt_bias")}
    return weights | {name: normal(tokens, heads) for name in "ab"}


def _qkv(tokens: int, k_heads: int, v_heads: int) -> dict[str, torch.Tensor]:
    heads = {"q": k_heads, "k": k_heads, "v": v_heads}
    return {name: normal(1, tokens, count, DIM) for name, count in heads.items()}


def gdn_decode(requests: int, k_heads: int, v_heads: int) -> Layers:
    kernel = _triton_kernels("fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    states, slots = _stored_states(requests, requests, v_heads)
    call = functools.partial(
        kernel,
        mixed_qkv=normal(requests, (2 * k_heads + v_heads) * DIM),
        **_raw_gates(requests, v_heads),
        scale=DIM**-0.5,
        out=normal(requests, 1, v_heads, DIM),
        ssm_state_indices=slots,
        use_qk_l2norm_in_kernel=True,
    )
    return Layers(lambda i: call(initial_state=states[i])[0], len(states))


def gdn_drafts(requests: int, tokens: int, k_heads: int, v_heads: int) -> Layers:
    """It stores the state after each token."""
    kernel = _triton_kernels("fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update
    states, slots = _stored_states(requests, requests * tokens, v_heads)
    call = functools.partial(
        kernel,
        **_qkv(requests * tokens, k_heads, v_heads),
        **_raw_gates(requests * tokens, v_heads),
        cu_seqlens=offsets(requests, tokens),
        ssm_state_indices=slots.view(requests, tokens),
        num_accepted_tokens=integers([1] * requests),
        use_qk_l2norm_in_kernel=True,
    )
    return Layers(lambda i: call(initial_state=states[i])[0], len(states))


def gdn_prefill(requests: int, tokens: int, k_heads: int, v_heads: int) -> Layers:
    """flash-linear-attention, with the gates computed and the states gathered beforehand."""
    gate = 1, requests * tokens, v_heads
    call = functools.partial(
        _triton_kernels("chunk").chunk_gated_delta_rule,
        **_qkv(requests * tokens, k_heads, v_heads),
        g=normal(*gate, dtype=torch.float32).abs() / -9,  # The logarithm of a slow decay.
        beta=normal(*gate).sigmoid(),
        initial_state=_states(requests, v_heads),
        output_final_state=True,
        cu_seqlens=offsets(requests, tokens),
        use_qk_l2norm_in_kernel=True,
    )
    return Layers(lambda _: call()[0])


def kda_prefill(requests: int, tokens: int, heads: int, gate_bound: float) -> Layers:
    """FlashKDA, with the states gathered beforehand."""
    vllm_package.load("_flashkda_C")
    ops, total = torch.ops._flashkda_C, requests * tokens
    out = normal(1, total, heads, DIM)
    call = functools.partial(
        ops.fwd,
        **_qkv(total, heads, heads),
        g=normal(1, total, heads, DIM),
        beta=normal(1, total, heads),
        scale=DIM**-0.5,
        out=out,
        workspace=filled(0, ops.get_workspace_size(total, heads, requests), dtype=torch.uint8),
        A_log=normal(heads, dtype=torch.float32),
        dt_bias=normal(heads, DIM, dtype=torch.float32),
        lower_bound=-gate_bound,
        cu_seqlens=offsets(requests, tokens),
        initial_state=_states(requests, heads),
        final_state=_states(requests, heads),
    )

    def run(_: int) -> torch.Tensor:
        call()
        return out

    return Layers(run)
