"""The images of a batch, inside which attention goes both ways."""

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata


class Spans:
    """The span arrays of attn_batch, at addresses that a graph can keep."""

    def __init__(self, device: torch.device, max_requests: int, max_tokens: int) -> None:
        with torch.inference_mode(False):
            self._offsets = torch.zeros(max_requests + 1, dtype=torch.int32, device=device)
            # Spans are disjoint, and each of those kept here holds a query.
            self._spans = torch.zeros(max_tokens, 2, dtype=torch.int32, device=device)
        self._is_empty = True

    def update(self, batch: CommonAttentionMetadata) -> dict[str, torch.Tensor]:
        """Uploads the spans that hold any of the batch's queries, and returns the arrays."""
        offsets, spans = _with_queries(batch)
        if spans:
            offsets += [len(spans)] * (len(self._offsets) - len(offsets))
            async_tensor_h2d(offsets, out=self._offsets)
            async_tensor_h2d(spans, out=self._spans[: len(spans)])
        elif not self._is_empty:
            self._offsets.zero_()
        self._is_empty = not spans
        return {"span_offsets": self._offsets[: batch.num_reqs + 1], "spans": self._spans}


def _with_queries(batch: CommonAttentionMetadata) -> tuple[list[int], list[tuple[int, int]]]:
    offsets: list[int] = [0]
    spans: list[tuple[int, int]] = []
    images = batch.mm_req_doc_ranges
    if not images or not any(images.values()):
        return offsets, spans
    rows = batch.query_start_loc_cpu.tolist()
    # The bound is exact while a request is in its prompt, which is where its images are.
    for request, end in enumerate(batch.seq_lens_cpu_upper_bound[: batch.num_reqs].tolist()):
        begin = end - (rows[request + 1] - rows[request])
        for first, last in sorted(images.get(request, ())):
            if max(first, begin) < min(last + 1, end):
                spans.append((first, min(last + 1, end)))
        offsets.append(len(spans))
    return offsets, spans
