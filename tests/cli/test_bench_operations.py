"""attn bench on rows of attn_select and attn_recur, on the CPU backend."""

import json

import test_bench
from command import ROOT, main

SELECT = {"name": "s", "operation": "select", "q_heads": 4, "dim": 128, "page": 16, "top_k": 8}
SELECT["requests"] = [[2, 1, 70], [1, 3, 50]]
RECUR = {"name": "r", "operation": "recur", "v_heads": 6, "k_heads": 3, "dim_k": 16}
RECUR["requests"] = [[2, 1], [1, 3]]
BLOCKS = {"score_kind": "block_max", "block_size": 4, "first_blocks": 1, "last_blocks": 1}


class Operations(test_bench.BenchTest):
    def test_every_key_runs_and_is_right(self):
        rows = [
            test_bench.ROW,
            SELECT,
            {**SELECT, "row_format": 132, "indices_are_slots": True, "index_lens": True},
            {**SELECT, "ratio": 4, "expand_entries": True, "q_dtype": "f16", "kv_dtype": "e4m3"},
            {**SELECT, **BLOCKS},
            RECUR,
            {**RECUR, "conv_width": 4, "drafts": True, "dim_v": 24, "batch_invariant": True},
            {**RECUR, "channel_gates": True, "gate_bound": 5, "state_dtype": "bf16"},
            {**RECUR, "conv_width": 4, "dtype": "f16", "v_heads": 1, "k_heads": 1},
        ]
        command = self.workloads([{**row, "name": f"row{i}"} for i, row in enumerate(rows)])
        for row, got in zip(rows, self.results(*command), strict=True):
            self.assertEqual(got["status"], "ok", got)
            self.assertGreater(float(got["us"]), 0)
            self.assertNotEqual(got["schedule_us"], "")
            self.assertIn(row.get("operation", "decode"), got["kernels"])
            if row.get("operation") == "select":
                self.assertEqual(got["error"], "")
            else:
                self.assertTrue(0 < float(got["error"]) < 5e-3, got)

    def test_a_wrong_result_has_no_time(self):
        for fault in ["one-input", "one-memory", "no-result"]:
            for row in self.results(*self.workloads([SELECT, RECUR]), status=1, FAULT=fault):
                self.assertEqual((row["status"], row["us"]), ("wrong", ""), fault)

    def costs(self, rows):
        mock = {"DEVICE_NAME": test_bench.H100, "FAULT": "refuse"}
        return {
            row["workload"]: (int(row["bytes"]), int(row["flops"]), float(row["floor_us"]))
            for row in self.results(*self.workloads(rows), status=1, **mock)
        }

    def test_costs_of_select(self):
        rows = json.loads((ROOT / "bench/select.json").read_text())
        costs = self.costs([*rows, {**SELECT, "requests": [[1, 8, 8]]}])
        moved = 32768 * 132 + 64 * (128 + 4) + 2048 * 4
        self.assertEqual(costs["index-decode-b1-32k"], (moved, 2 * 32768 * 64 * 128, 2.8))
        flops = 2 * 64 * 128 * sum(range(32768 - 4095, 32769))
        self.assertEqual(
            costs["index-prefill-4k-of-32k"][1:], (flops, round(1.4 + flops / (2 * 807e6), 1))
        )
        self.assertEqual(costs["m3-index-b16-64k"][0], 16 * (65536 * 256 + 256 + 16 * 4))
        self.assertEqual(costs["s"][:2], (8 * 8 * 4, 0))

    def test_costs_of_recur(self):
        costs = self.costs(json.loads((ROOT / "bench/recur.json").read_text()))
        state, channels = 32 * 128 * 128, 64 * 128
        token = 2 * (channels + 2 * 32 + 32 * 128)
        moved = 8192 * token + 2 * 4 * state
        self.assertEqual(costs["gdn-prefill-8k"], (moved, 6 * 8192 * state, 67.8))
        moved = 32 * (4 * token + 5 * 4 * state + (3 + 6) * 2 * channels) + 4 * 2 * channels
        self.assertEqual(costs["gdn-decode-b32-q4"][0], moved)

    def test_compare_once_and_first_call(self):
        rows = self.workloads([SELECT, RECUR])
        old = self.file("old.csv", "gpu,workload,us\nX,s,1e9\nX,r,0.01")
        output = self.attn(*rows, "--compare", old, status=1, DEVICE_NAME="X")
        self.assertRegex(output, "regression: r took 0.01 .*\n.*\n1 of the 2 rows")
        self.assertRegex(self.attn(*rows, "--once"), "s: launched cpu_select.*\nr: launched cpu_")
        self.assertRegex(self.attn(*rows, "--first-call"), r"\ns +\d.*\nr +\d")

    def test_rows_that_cannot_run_say_why(self):
        rows = [
            {**SELECT, "row_format": 7},
            {**RECUR, "k_heads": 4},
            {**SELECT, "name": "s2", "requests": [[1000, 1, 2000000]]},
            {**RECUR, "name": "r2", "v_heads": 96, "dim_k": 128, "requests": [[1000000, 1]]},
        ]
        results = self.results(*self.workloads(rows), status=1)
        for row, words in zip(results, ["row_format", "k_heads", "GB", "GB"], strict=True):
            self.assertEqual(row["status"], "unsupported")
            self.assertIn(words, row["message"])
        for flag in ["--decode-kernel", "--prefill-kernel", "--split-keys"]:
            results = self.results(*self.workloads([SELECT, RECUR]), flag, 64, status=1)
            self.assertEqual([row["status"] for row in results], ["unsupported"] * 2, flag)

    def test_bad_rows_are_refused(self):
        for row, message in [
            ({**SELECT, "topk": 4}, 'unknown key "topk"; did you mean "top_k"'),
            ({**SELECT, "conv_width": 4}, 'for recur rows, and this row\'s "operation" is select'),
            ({**RECUR, "page": 16}, "it is for attention and select rows"),
            ({**RECUR, "operation": None}, '"operation" is attention'),
            ({**RECUR, "operation": "recurr"}, "attention or select or recur"),
            ({**RECUR, "requests": [[1, 1, 9]]}, "must be [count, query length]"),
            ({**RECUR, "requests": [[9, 2**30]]}, "query tokens"),
            ({**SELECT, "top_k": None}, 'the key "top_k" is missing'),
        ]:
            self.refuses(message, *self.workloads([row]))

    def test_explain_names_kernels_and_tune_refuses(self):
        rows = self.file("rows.json", [SELECT, RECUR, {**RECUR, "name": "odd", "k_heads": 4}])
        words = ("--device", "cpu", "--workloads", rows)
        output = self.attn("explain", *words, status=1)
        self.assertRegex(output, r"\ns +cpu_select.*\nr +cpu_recur.*\nodd +not served: .*k_heads")
        profile = self.folder / "profile"
        self.refuses("s is a select row", "tune", *words, "--output", profile)
        self.assertFalse(profile.exists())


if __name__ == "__main__":
    main()
