"""attn explain, attn info, and the command itself."""

import re

from command import ROOT, CommandTest, main

EXPLAIN = ("explain", "--architecture", "cpu")
HEADS = ("--q-heads", "32", "--dim-qk", "128")
LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
LLAMA_FLAGS = "--q-heads 32 --kv-heads 8 --dim-qk 128"


class Command(CommandTest):
    def test_help_and_version(self):
        for command in ["info", "explain", "check", "bench", "tune", "replay"]:
            self.assertIn(f"\n  {command} ", self.attn("--help"))
            self.assertIn(f"attn {command} [OPTIONS]", self.attn(command, "--help"))
        self.assertRegex(self.attn("--version"), r"^libattn \d+\.\d+\.\d+\n$")
        self.refuses("give a subcommand")
        self.refuses('did you mean "bench"', "bnech")

    def test_output_that_cannot_be_written_is_a_failure(self):
        row = {"name": "a", "q_heads": 1, "dim_qk": 8, "page": 16, "requests": [[1, 1, 8]]}
        rows = ("--device", "cpu", "--workloads", self.file("rows.json", [row]))
        capture = ROOT / "tests/files/v1.capture"
        for words in [
            ["--version"],
            ["--help"],
            ["info"],
            ["info", "--help"],
            [*EXPLAIN, *HEADS],
            ["explain", "--matrix"],
            ["check", "--device", "cpu", "--only", "random-1$", "--cases", 1],
            ["bench", *rows],
            ["tune", *rows, "--output", self.folder / "attn.profile"],
            ["replay", capture, "--json"],
        ]:
            for redirection in [">/dev/full", ">&-"]:
                with self.subTest(words=words, redirection=redirection):
                    output = self.attn(*words, status=1, redirection=redirection)
                    self.assertIn("cannot write to standard output", output)
        self.assertIn("No space left", self.attn("bench", *rows, "--csv", "/dev/full", status=1))

    def test_info_lists_the_cpu(self):
        output = self.attn("info")
        self.assertRegex(output, r"cpu:0: .* threads\n  cpu_decode .* runs here\n")
        self.assertRegex(output, r"\n  cpu_select .* runs here\n")


class Explain(CommandTest):
    def explain(self, config, *words, status=0):
        path = self.file("config.json", config)
        return self.attn(*EXPLAIN, "--config", path, *words, status=status)

    def plans(self, config, *words):
        return re.findall(r"^\S.*?: (--.*)$", self.explain(config, *words), re.MULTILINE)

    def test_the_support_matrix_is_current(self):
        self.assertTrue(
            self.attn("explain", "--matrix") == (ROOT / "docs/kernels.md").read_text(),
            "docs/kernels.md is stale: run attn explain --matrix > docs/kernels.md",
        )

    def test_verdicts(self):
        self.assertRegex(self.attn(*EXPLAIN, *HEADS), r"cpu_prefill +chosen")
        output = self.attn(*EXPLAIN, *HEADS, "--max-query-len", 1)
        self.assertRegex(output, r"cpu_decode +chosen")
        self.assertRegex(output, r"cpu_prefill +usable +none is needed")

    def test_the_last_value_counts_and_is_decimal(self):
        output = self.attn(*EXPLAIN, *HEADS, "--window", 5, "--window=010", "--alibi", "--alibi")
        self.assertIn("plan: --q-heads 32 --dim-qk 128 --window 10 --alibi\n", output)

    def test_a_plan_that_nothing_serves_fails(self):
        output = self.attn(
            "explain", "--architecture", "sm_90", *HEADS, "--q-dtype", "f32", status=1
        )
        self.assertRegex(output, r"cpu_decode +rejected +it needs a CPU")
        self.assertIn("Not served", output)

    def test_every_architecture_serves_every_benchmark_row(self):
        for name in "sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 gfx90a gfx942 cpu".split():
            for path in (ROOT / "bench").glob("*.json"):
                output = self.attn("explain", "--architecture", name, "--workloads", path)
                kind = path.stem if path.stem in ("select", "recur") else "(decode|drafts) "
                served = [line for line in output.splitlines() if re.search(f"_{kind}", line)]
                self.assertEqual(len(served), path.read_text().count('"name"'), output)

    def test_plain_models(self):
        self.assertEqual(self.plans(LLAMA), [LLAMA_FLAGS])
        unused = {"sliding_window": 4096, "use_sliding_window": False, "head_dim": None}
        self.assertEqual(self.plans({**LLAMA, **unused}), [LLAMA_FLAGS])
        self.assertEqual(self.plans({"n_head": 12, "n_embd": 768}), ["--q-heads 12 --dim-qk 64"])

    def test_nested_config_and_overrides(self):
        config = {"torch_dtype": "float16", "text_config": LLAMA, "vision_config": {"n_head": 3}}
        self.assertEqual(self.plans(config), [LLAMA_FLAGS + " --q-dtype f16"])
        self.assertEqual(
            self.plans(config, "--kv-heads", 1, "--q-dtype", "bf16"),
            ["--q-heads 32 --kv-heads 1 --dim-qk 128 --q-dtype bf16"],
        )

    def test_each_kind_of_layer_gets_a_plan(self):
        types = ["sliding_attention", "full_attention", "linear_attention"] * 2
        self.assertEqual(
            self.plans({**LLAMA, "sliding_window": 128, "layer_types": types}),
            [LLAMA_FLAGS, LLAMA_FLAGS + " --window 128"],
        )
        gemma = {"model_type": "gemma2", "sliding_window": 4096, "attn_logit_softcapping": 50.0}
        wide = LLAMA_FLAGS.replace("128", "256")
        self.assertEqual(
            self.plans({**LLAMA, **gemma}),
            [wide + " --softcap 50", wide + " --window 4096 --softcap 50"],
        )

    def test_linear_layers_get_their_kernels(self):
        qwen = {**LLAMA, "model_type": "qwen3_5_text", "linear_num_value_heads": 48}
        output = self.explain(qwen)
        self.assertIn("Gated DeltaNet layers: 16 key heads of 128, 48 value heads of 128", output)
        self.assertRegex(output, r"cpu_recur +chosen")
        kda = {"layer_types": ["linear_attention"]}
        kda["linear_attn_config"] = {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 4}
        self.assertIn("KDA layers: 8 key heads of 64", self.explain(kda))
        for key, size in [("linear_conv_kernel_dim", 3), ("linear_key_head_dim", 1024)]:
            self.assertIn("Not served", self.explain({**qwen, key: size}, status=1))

    def test_indexers_get_their_kernels(self):
        mla = {"num_attention_heads": 64, "qk_rope_head_dim": 64}
        for model_type, heads in [("deepseek_v32", 64), ("glm_moe_dsa", 32)]:
            output = self.explain({**mla, "model_type": model_type}, "--architecture", "sm_90")
            self.assertIn(f"Lightning indexer: {heads} heads of 128, top_k 2048", output)
            self.assertRegex(output, r"sm90_select +chosen")
        flash = {**mla, "model_type": "glm5_next_text", "index_kpool": 4}
        self.assertIn("top_k 512, page_size 64, ratio 4, row_format 132", self.explain(flash))
        self.assertIn("Not served", self.explain({**flash, "index_head_dim": 40}, status=1))
        no_tail = {**flash, "index_kpool_always_select_tail": False}
        self.assertIn("Leaving out the indexer", self.explain(no_tail))

        sparse = {"sparse_attention_freq": [0, 1], "sparse_num_index_heads": 8}
        m3 = {**LLAMA, "model_type": "minimax_m3_vl_text", "sparse_attention_config": sparse}
        output = self.explain(m3)
        self.assertIn("Block indexer: 8 heads of 128, top_k 16, page_size 128", output)
        self.assertRegex(output, r"cpu_select +chosen")

    def test_an_unknown_model_is_never_called_served(self):
        known = {**LLAMA, "model_type": "llama"}
        self.assertNotIn("Not known", self.explain(known))
        for config in [
            {**LLAMA, "model_type": "new"},
            {"model_type": "new", "text_config": known},
            {"model_type": "llava", "text_config": {**LLAMA, "model_type": "new"}},
        ]:
            output = self.explain(config, status=1)
            self.assertIn('Not known: the model type "new"', output)
            self.assertIn(LLAMA_FLAGS, output)
        self.assertIn("It has no model_type", self.explain(LLAMA))

    def test_layers_that_no_plan_describes_are_not_served(self):
        config = {**LLAMA, "layer_types": ["full_attention", "new"]}
        self.assertIn("Not served: no plan", self.explain(config, status=1))

    def test_deepseek_v4_has_a_window_and_an_extra_cache(self):
        model = {"model_type": "deepseek_v4", "num_attention_heads": 64}
        window = "--q-heads 64 --kv-heads 1 --dim-qk 512 --window 128"
        plans = [
            f"{window} --v-in-k",
            f"{window} --top-k 512 --v-in-k --extra-ratio 4",
            f"{window} --v-in-k --extra-ratio 128",
        ]
        self.assertEqual(self.plans({**model, "compress_ratios": [0, 4, 128, 4]}), plans)
        self.assertIn("64 heads of 128, top_k 512, page_size 64, ratio 4", self.explain(model))
        kind = "heavily_compressed_attention"
        self.assertEqual(
            self.plans({**model, "layer_types": [kind], "compress_rates": {kind: 32}}),
            [f"{window} --v-in-k --extra-ratio 32"],
        )

    def test_images_need_spans(self):
        text = {**LLAMA, "head_dim": 128, "global_head_dim": 128, "sliding_window": 64}
        window = LLAMA_FLAGS + " --window 64 --spans"
        self.assertEqual(
            self.plans({"model_type": "gemma3", "text_config": text}),
            [LLAMA_FLAGS + " --spans", window],
        )
        text["use_bidirectional_attention"] = "vision"
        self.assertEqual(
            self.plans({"model_type": "gemma4", "text_config": text}), [LLAMA_FLAGS, window]
        )

    def test_mla_has_two_plans(self):
        config = {"num_attention_heads": 128, "kv_lora_rank": 512, "v_head_dim": 128}
        config.update(qk_nope_head_dim=128, qk_rope_head_dim=64)
        self.assertEqual(
            self.plans(config, "--kv-dtype", "e4m3"),
            [
                "--q-heads 128 --dim-qk 192 --dim-v 128 --page-size 0",
                "--q-heads 128 --kv-heads 1 --dim-qk 576 --dim-v 512 --kv-dtype e4m3"
                " --max-query-len 1 --v-in-k",
            ],
        )

    def test_configs_as_python_and_editors_save_them(self):
        text = '\ufeff{"n_head": 2,\r\n"limit": [-Infinity, NaN], "a": "\\"NaN", "n_embd": 128}'
        self.assertEqual(self.plans(text), ["--q-heads 2 --dim-qk 64"])

    def test_bad_input(self):
        self.refuses("give --q-heads and --dim-qk", *EXPLAIN)
        self.refuses("--config excludes --workloads", *EXPLAIN, "--config=a", "--workloads=b")
        self.refuses("--matrix goes with no other flag", *EXPLAIN, "--matrix")
        self.refuses("--config: the value is empty", *EXPLAIN, "--config", "")
        self.refuses("--config: its value is missing", *EXPLAIN, "--config=", "--alibi")
        self.refuses('--q-dtype: unknown type "int8"', *EXPLAIN, "--q-dtype", "int8")
        self.refuses("alibi", *EXPLAIN, *HEADS, "--alibi=false")
        self.refuses("kv_heads", *EXPLAIN, *HEADS, "--kv-heads", 5)
        self.refuses("cpu_decode", *EXPLAIN, *HEADS, "--decode-kernel", "none")
        self.refuses("sm_90", "explain", "--architecture", "hopper", *HEADS)
        for config, message in [
            ({}, "has no num_attention_heads"),
            ([], "must be an object"),
            ({"num_attention_heads": 7, "hidden_size": 100}, "give --dim-qk"),
            ({**LLAMA, "head_dim": "128"}, 'config.json: head_dim is "128"'),
            ({**LLAMA, "kv_lora_rank": 512}, "it has kv_lora_rank but no qk_"),
            ({**LLAMA, "per_layer_config": {"3": {}}}, "names layer 3, which layer_types lacks"),
            ({**LLAMA, "layer_types": ["mamba"]}, "no softmax attention"),
        ]:
            self.refuses(message, *EXPLAIN, "--config", self.file("config.json", config))


if __name__ == "__main__":
    main()
