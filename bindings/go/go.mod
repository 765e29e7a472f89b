module libattn.invalid/attn

go 1.22
