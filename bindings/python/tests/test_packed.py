"""Caches of packed rows, against packing that is written out here."""

import pytest
from reference import TOLERANCE, attend, error

import libattn

torch = pytest.importorskip("torch")

PAGES, PAGE_SIZE = 3, 16
# By row_format: the values in e4m3, those of one scale, and the least amax.
FORMATS = {656: (512, 128, 448e-4), 584: (448, 64, 1e-4), 132: (128, 128, 1e-4)}
formats = pytest.mark.parametrize(
    ("row_format", "dim"), [(656, 576), (656, 512), (584, 512), (132, 128)]
)


def pack(rows, row_format):
    """The pages' bytes for bf16 [slots, 1, dim], and the real values that they hold."""
    quantised, group, least = FORMATS[row_format]
    groups, rest = rows[..., :quantised].double().unflatten(-1, (-1, group)), rows[..., quantised:]
    exponents = (groups.abs().amax(-1, keepdim=True).clamp(least) / 448).log2().ceil()
    values = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
    real = torch.cat([(values.double() * exponents.exp2()).flatten(2), rest], -1).float()

    def as_bytes(*parts):
        columns = [part.flatten(1).contiguous().view(torch.uint8) for part in parts]
        return torch.cat(columns, 1).view(PAGES, -1)

    scales, pad = exponents.exp2().float(), torch.nn.functional.pad
    if row_format == 656:
        pages = [as_bytes(values, scales, pad(rest, (0, 64 - rest.shape[-1])))]
    elif row_format == 584:
        pages = [as_bytes(values, rest), as_bytes(pad(exponents[..., 0] + 127, (0, 1)).byte())]
    else:
        pages = [as_bytes(values), as_bytes(scales)]
    return torch.cat(pages, 1), real


class Packed:
    """Empty pages with gaps between them, and a row for each slot, from zeros to large values."""

    def __init__(self, device, row_format, dim):
        self.backend, self.bytes = libattn.Backend(device), PAGE_SIZE * row_format
        self.memory = torch.full((PAGES, self.bytes + 448), 255, dtype=torch.uint8, device=device)
        self.pages = self.memory[:, : self.bytes].view(PAGES, PAGE_SIZE, 1, row_format)
        desc = {"dim_qk": dim} if (row_format, dim) == (656, 512) else {}
        self.cache = libattn.Cache(self.backend, self.pages, row_format=row_format, **desc)
        sizes = torch.logspace(-6, 1, PAGES * PAGE_SIZE)[:, None, None]
        rows = (torch.randn(len(sizes), 1, dim) * sizes).bfloat16()
        rows[0] = 0
        self.expected, self.real = pack(rows, row_format)
        self.slots = torch.randperm(len(rows), dtype=torch.int32).to(device)
        self.rows = rows.to(device)[self.slots]
        self.table = torch.arange(PAGES, dtype=torch.int32, device=device)[None]
        self.offsets = torch.tensor([0, len(rows)], dtype=torch.int32, device=device)

    def assert_holds(self, expected):
        assert self.memory[:, : self.bytes].cpu().equal(expected)
        assert (self.memory[:, self.bytes :] == 255).all()


@formats
def test_write_gather_and_copy(device, row_format, dim):
    packed = Packed(device, row_format, dim)
    packed.cache.write(packed.slots, packed.rows)
    packed.assert_holds(packed.expected)

    real = torch.empty(packed.real.shape, device=device)
    packed.cache.gather(packed.table, packed.offsets, k=real)
    assert real.cpu().equal(packed.real)

    sources, destinations = packed.slots[:5], packed.slots[5:10]
    packed.cache.copy(sources, destinations)
    rows = packed.rows[packed.slots.argsort()]
    rows[destinations] = rows[sources]
    packed.assert_holds(pack(rows.cpu(), row_format)[0])


@pytest.mark.parametrize(
    ("row_format", "dim", "compiler"), [(656, 512, "aot_eager"), (584, 512, "inductor")]
)
def test_a_compiled_layer(device, row_format, dim, compiler):
    packed, keys = Packed(device, row_format, dim), PAGES * PAGE_SIZE
    sizes = {"q_heads": 16, "kv_heads": 1, "dim_qk": dim, "dim_v": 512, "row_format": row_format}
    capacities = {"page_size": PAGE_SIZE, "max_requests": 1, "max_tokens": 2, "max_kv_len": keys}
    plan = libattn.Plan(packed.backend, causal=False, top_k=20, block_size=1, **sizes, **capacities)
    q = (torch.randn(2, 16, dim) / 4).to(device, torch.bfloat16)
    lists = packed.slots[:40].view(2, 1, 20).clone()
    q_offsets, kv_lens = packed.offsets.clamp(max=2), packed.offsets[1:].clone()

    def layer(rows, q):
        packed.cache.write(packed.slots, rows)
        step = plan.schedule(q_offsets, kv_lens)
        return step.run(q, packed.cache, packed.table, block_indices=lists)

    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        out = torch.compile(layer, backend=compiler, fullgraph=True)(packed.rows, q)
    packed.assert_holds(packed.expected)
    listed = (lists.cpu() == torch.arange(keys)[:, None]).any(-1).numpy()
    expected, _ = attend(q, packed.real, packed.real[..., :512], listed)
    assert error(out, expected) < TOLERANCE["bfloat16"]


def test_a_compiled_layer_with_an_extra_cache(device):
    window, entries = Packed(device, 584, 512), Packed(device, 584, 512)
    keys = PAGES * PAGE_SIZE
    sizes = {"q_heads": 16, "kv_heads": 1, "dim_qk": 512, "row_format": 584, "extra_ratio": 4}
    capacities = {"page_size": PAGE_SIZE, "max_requests": 1, "max_tokens": 2, "max_kv_len": keys}
    plan = libattn.Plan(window.backend, causal=True, window=8, **sizes, **capacities)
    q = (torch.randn(2, 16, 512) / 4).to(device, torch.bfloat16)
    q_offsets, kv_lens = window.offsets.clamp(max=2), window.offsets[1:].clone()
    extra = {"extra_cache": entries.cache, "extra_page_table": entries.table}

    def layer(rows, q):
        window.cache.write(window.slots, rows)
        entries.cache.write(entries.slots, rows.flip(0))
        return plan.schedule(q_offsets, kv_lens).run(q, window.cache, window.table, **extra)

    torch.compiler.reset()
    out = torch.compile(layer, backend="aot_eager", fullgraph=True)(window.rows, q)
    assert torch.equal(out, layer(window.rows, q))


def test_bad_arguments_are_named():
    packed = Packed("cpu", 656, 576)
    for desc, message in [
        ({"row_format": 584}, "k has shape"),
        ({"dim_qk": 320}, "dim_qk"),
        ({"k_scale": torch.ones(1)}, "packed rows hold V and their own scales"),
        ({"k": packed.pages[:, ::2]}, "a packed page has no gaps"),
    ]:
        with pytest.raises(libattn.InvalidArgumentError, match=message):
            libattn.Cache(packed.backend, **{"k": packed.pages, "row_format": 656} | desc)
