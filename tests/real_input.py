"""Checks libattn on the Q, K and V of a pretrained model's layers, against the model's own output.

The model runs in fp32 with eager attention. libattn then takes its tensors in bf16 and in fp16,
prefills most of the text over a paged cache, and decodes the rest one token at a time. Each layer
is one request of the batch.

    python tests/real_input.py                # every layer
    python tests/real_input.py --save FILE    # four layers, for a machine without the model
    python tests/real_input.py --load FILE
"""

import argparse
import codecs
import contextlib
import io
import sys

import torch
from safetensors.torch import load_file, save_file

import libattn

TOKENS, DECODED, PAGE_SIZE, SAVED_LAYERS = 256, 32, 16, 4
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3}


def real_text():
    """Prose and code that come with Python: its Zen, and a page of its documentation."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13") + "\n\n" + contextlib.contextmanager.__doc__


@torch.no_grad()
def record(name):
    """Each layer's q, k, v and out, stacked as [layers, tokens, heads, dim], and the scale."""
    import transformers
    from transformers.masking_utils import eager_mask
    from transformers.models.llama.modeling_llama import eager_attention_forward

    layers, scales = [], set()

    def recording(module, q, k, v, mask, scaling, **options):
        out, weights = eager_attention_forward(module, q, k, v, mask, scaling, **options)
        layers.append([x[0].transpose(0, 1) for x in (q, k, v)] + [out[0]])
        scales.add(scaling)
        return out, weights

    transformers.AttentionInterface.register("recording", recording)
    transformers.AttentionMaskInterface.register("recording", eager_mask)
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recording"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(real_text(), return_tensors="pt")
    model(tokens.input_ids[:, :TOKENS])
    stacked = map(torch.stack, zip(*layers, strict=True))
    return dict(zip(("q", "k", "v", "out"), stacked, strict=True), scale=torch.tensor(list(scales)))


def exact(q, k, v, scale):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2)


def prefill_and_decode(backend, q, k, v, scale):
    layers, tokens, q_heads, dim = q.shape
    device = f"{backend.device_type}:0".replace("hip", "cuda")
    q, k, v = (x.to(device) for x in (q, k, v))
    table = torch.randperm(layers * -(-tokens // PAGE_SIZE)).view(layers, -1).to(device)
    pages = k.new_full((2, table.numel(), PAGE_SIZE, k.shape[2], dim), torch.nan)
    cache = libattn.Cache(backend, *pages)
    slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten(1)
    outs, start = [], 0
    for end in range(tokens - DECODED, tokens + 1):
        new = end - start
        plan = libattn.Plan(
            backend,
            q_heads=q_heads,
            kv_heads=k.shape[2],
            dim_qk=dim,
            q_dtype=q.dtype,
            page_size=PAGE_SIZE,
            scale=scale,
            causal=True,
            max_requests=layers,
            max_tokens=layers * new,
            max_query_len=new,
            max_kv_len=tokens,
        )
        offsets = torch.arange(layers + 1, device=device) * new
        step = plan.schedule(offsets, offsets.new_full((layers,), end))
        new_slots, new_q, new_k, new_v = (
            x[:, start:end].flatten(0, 1).contiguous() for x in (slots, q, k, v)
        )
        cache.write(new_slots, new_k, new_v)
        outs.append(step.run(new_q, cache, table).unflatten(0, (layers, new)))
        start = end
    return torch.cat(outs, 1).cpu()


def errors(out, expected):
    """The relative error of each layer's each token."""
    difference = out.double() - expected.double()
    return difference.flatten(2).norm(dim=-1) / expected.double().flatten(2).norm(dim=-1)


def check(backend, tensors):
    """Holds libattn to the contract against float64 on the rounded inputs.

    Against the model it may be off by that, plus what rounding the inputs alone costs each token.
    """
    scale, passed = tensors["scale"].item(), True
    if errors(exact(tensors["q"], tensors["k"], tensors["v"], scale), tensors["out"]).max() > 1e-4:
        sys.exit("The model's output is not plain causal attention on the recorded tensors")
    print(f"{backend.name}: {len(tensors['q'])} layers, the largest error of a token against")
    print(f"{'':17}{'float64':>9}{'the model':>11}{'(from rounding Q, K, V)':>25}")
    for dtype, tolerance in TOLERANCES.items():
        q, k, v = (tensors[name].to(dtype) for name in "qkv")
        out, expected = prefill_and_decode(backend, q, k, v, scale), exact(q, k, v, scale)
        own, total = errors(out, expected), errors(out, tensors["out"])
        rounding = errors(expected, tensors["out"])
        good = (own < tolerance) & (total < rounding + tolerance)
        for phase, rows in ("prefill", slice(-DECODED)), ("decode", slice(-DECODED, None)):
            worst = [x[:, rows].max() for x in (own, total, rounding)]
            verdict = "ok" if good[:, rows].all() else "FAILED"
            name = str(dtype).removeprefix("torch.")
            print(f"{name:9}{phase:8}{worst[0]:9.1e}{worst[1]:11.1e}{worst[2]:25.1e}  {verdict}")
        passed &= bool(good.all())
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--save", metavar="FILE", help="save some layers' tensors, and stop")
    mode.add_argument("--load", metavar="FILE", help="check the tensors of an earlier --save")
    options = parser.parse_args()

    torch.manual_seed(0)
    tensors = load_file(options.load) if options.load else record(options.model)
    if options.save:
        layers = torch.linspace(0, len(tensors["q"]) - 1, SAVED_LAYERS).long()
        save_file({n: x if n == "scale" else x[layers] for n, x in tensors.items()}, options.save)
    elif not check(libattn.Backend(options.device), tensors):
        sys.exit(1)


if __name__ == "__main__":
    main()
