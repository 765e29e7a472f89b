"""Groups queries, each with a range of keys, into few requests under one of libattn's masks.

All the rows of a batch lie end to end here, and keys are counted without the padding.
"""

from dataclasses import dataclass

import numpy as np

from libattn._mask_ranges import Array
from libattn._types import PlanDesc


@dataclass(frozen=True)
class Requests:
    """Request r is the queries `q_offsets[r]:q_offsets[r + 1]`, and keys from `starts[r]` on."""

    fields: PlanDesc
    q_offsets: Array
    starts: Array
    kv_lens: Array
    span_offsets: Array | None = None
    spans: Array | None = None

    def __len__(self) -> int:
        return len(self.starts)


def _offsets(joined: Array) -> Array:
    """`joined[i]` says whether query i + 1 is in the request of query i."""
    return np.flatnonzero(np.concatenate([[True], ~joined, [True]]))


def _group_unmasked(first: Array, end: Array) -> Requests:
    """Serves any ranges, with a request for each run of queries that have the same one."""
    q_offsets = _offsets((first[1:] == first[:-1]) & (end[1:] == end[:-1]))
    heads = q_offsets[:-1]
    return Requests({"causal": False}, q_offsets, first[heads], (end - first)[heads])


def _group_diagonal(first: Array, end: Array, own: Array, window: int) -> Requests | None:
    """Makes requests whose queries are their last keys, if a mask then gives every range's end.

    A request goes on for as long as its first key and `window` give each range's start.
    """
    live = first < end
    if (live & ((own <= first) | (own > end))).any():
        return None
    next_first = np.maximum(first[:-1], own[1:] - window) if window else first[:-1]
    follows = (own[1:] == own[:-1] + 1) & (first[1:] == next_first)
    joined = np.where(live[1:], live[:-1] & follows, ~live[:-1])
    q_offsets = _offsets(joined)
    heads, sizes = q_offsets[:-1], np.diff(q_offsets)
    starts, ends = first[heads], own[q_offsets[1:] - 1]
    batch = q_offsets, starts, np.where(live[heads], ends - starts, 0)
    fields: PlanDesc = {"window": window} if window else {}

    ahead = np.where(live, end - own, 0)
    if not ahead.any():
        return Requests(fields | {"causal": True}, *batch)

    # A query that sees ahead is in a span if the next query shares its request and its end.
    continued = np.append(joined & (end[1:] == end[:-1]), False) & (ahead > 0)
    if (continued == (ahead > 0)).all():
        openers = np.flatnonzero(continued & ~np.roll(continued, 1))
        start = np.repeat(starts, sizes)[openers]
        spans = np.stack([own[openers] - 1 - start, end[openers] - start], 1)
        span_offsets = np.searchsorted(openers, q_offsets)
        return Requests(fields | {"causal": True, "spans": True}, *batch, span_offsets, spans)

    # Otherwise all must see equally far ahead, as in an encoder with a window.
    reach = int(ahead.max())
    if (end == np.minimum(own + reach, np.repeat(ends, sizes)))[live].all():
        return Requests(fields | {"causal": False, "window_right": reach + 1}, *batch)
    return None


def group_queries(first: Array, end: Array, own: Array) -> Requests:
    """The fewest requests that give these ranges. `own` is one past each query's own key."""
    first, end = (np.where(first < end, edge, 0) for edge in (first, end))
    widest = int(np.where(first < end, own - first, 0).max())
    choices = [_group_unmasked(first, end)]
    choices += filter(None, (_group_diagonal(first, end, own, w) for w in (0, max(widest, 1))))
    return min(choices, key=lambda requests: (len(requests), len(requests.fields)))
