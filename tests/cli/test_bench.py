"""attn bench, on the CPU backend."""

import csv
import json
import math

from command import ROOT, CommandTest, main

BENCH = ("bench", "--device", "cpu", "--threads", "1")
H100 = "NVIDIA H100 80GB HBM3"
EVERY_KEY = ROOT / "tests/cli/workloads.json"
ROW = {"name": "a", "q_heads": 2, "dim_qk": 64, "page": 16, "requests": [[2, 1, 40]]}


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


class BenchTest(CommandTest):
    def workloads(self, rows):
        return (*BENCH, "--workloads", self.file("rows.json", rows))

    def results(self, *words, **options):
        self.table = self.attn(*words, "--csv", self.folder / "out.csv", **options)
        return read_csv(self.folder / "out.csv")


class Measuring(BenchTest):
    def test_every_key_runs_and_is_right(self):
        rows = self.results(*BENCH, "--workloads", EVERY_KEY)
        names = [row["name"] for row in json.loads(EVERY_KEY.read_text())]
        self.assertEqual([row["workload"] for row in rows], names)
        for row in rows:
            limit = {"all-fp8": 5e-2, "page1-int64": 1e-3}.get(row["workload"], 5e-3)
            self.assertTrue(0 < float(row["error"]) < limit, row)
            self.assertGreater(float(row["us"]), 0)
        self.assertIn("wall clock", self.table)
        self.assertRegex(self.table, r"\nhnd .* us on decode\n")

    def test_costs_floors_and_targets_are_the_published_ones(self):
        targets = read_csv(ROOT / "bench/targets.csv")
        rows = self.results(*BENCH, status=1, DEVICE_NAME=H100, FAULT="refuse")
        for got, want in zip(rows, targets, strict=True):
            self.assertEqual((got["gpu"], got["workload"]), ("h100", want["workload"]))
            self.assertEqual(got["target_us"], want["target_us"])
            self.assertEqual(float(got["best_us"] or 0), float(want["best_us"] or 0))
            if want["floor_us"]:
                self.assertEqual(got["floor_us"], want["floor_us"], want["workload"])
        rows = self.results(*BENCH, status=1, DEVICE_NAME="NVIDIA H200", FAULT="refuse")
        self.assertEqual((rows[2]["floor_us"], rows[2]["target_us"]), ("30.9", ""))

    def test_every_file_of_rows_is_valid(self):
        for path in (ROOT / "bench").glob("*.json"):
            rows = self.results(*BENCH, "--workloads", path, status=1, FAULT="refuse")
            self.assertEqual(len(rows), len(json.loads(path.read_text())))

    def test_a_known_row_shows_its_ratios(self):
        (row,) = self.results(*BENCH, "--only", "^decode-b1-200$", DEVICE_NAME=H100)
        us = float(row["us"])
        line = next(line for line in self.table.splitlines() if line.startswith("decode-b1-200"))
        for cell, yardstick in zip(
            line.split()[4:7], [1.4 + 835584 / 3113e3, 5.5, 9.07], strict=True
        ):
            self.assertTrue(math.isclose(float(cell), us / yardstick, rel_tol=0.01), line)
        self.assertEqual("MISS" in line, us > 5.5 * 1.02)
        self.assertIn("geometric mean of time / best peer", self.table.splitlines()[-1])

    def test_another_shape_or_card_has_no_target(self):
        renamed = self.workloads([{**ROW, "name": "decode-b1-200"}])
        (row,) = self.results(*renamed, DEVICE_NAME=H100)
        self.assertEqual((row["floor_us"], row["target_us"]), ("1.4", ""))
        rows = self.results(*BENCH, status=1, DEVICE_NAME="NVIDIA H100 PCIe", FAULT="refuse")
        self.assertEqual({(r["gpu"], r["floor_us"]) for r in rows}, {("NVIDIA H100 PCIe", "")})

    def test_the_run_goes_on_after_a_bad_row(self):
        rows = self.workloads([{**ROW, "window": 13}, {**ROW, "name": "b"}])
        for fault, outcome, words in [
            ("wrong", "wrong", "WRONG"),
            ("idle", "wrong", "inf"),
            ("error", "failed", "failed"),
            ("crash", "failed", "its process ended"),
            ("hang", "failed", "no result within 4 s"),
        ]:
            with self.subTest(fault):
                timeout = 4 if fault == "hang" else 0
                bad, good = self.results(*rows, "--timeout", timeout, status=1, FAULT=fault)
                self.assertEqual((bad["status"], bad["us"], good["status"]), (outcome, "", "ok"))
                self.assertIn(words, self.table)

    def test_rows_that_cannot_run_say_why(self):
        huge = {
            **ROW,
            "name": "huge",
            "q_heads": 64,
            "page": 4096,
            "requests": [[1000, 1, 2000000]],
        }
        rows = self.workloads([{**ROW, "dim_qk": 100000}, huge, {**ROW, "name": "b"}])
        odd, large, good = self.results(*rows, status=1)
        self.assertIn("dim_qk", odd["message"])
        self.assertRegex(large["message"], "it needs .* GB")
        self.assertEqual(good["status"], "ok")

    def test_a_named_kernel_never_falls_back(self):
        (row,) = self.results(*self.workloads([ROW]), "--decode-kernel", "none", status=1)
        self.assertIn("cpu_decode", row["message"])

    def test_once_and_first_call(self):
        self.assertEqual(self.attn(*self.workloads([ROW]), "--once"), "a: launched cpu_decode\n")
        cells = self.attn(*self.workloads([ROW]), "--first-call").splitlines()[-1].split()
        self.assertAlmostEqual(sum(map(float, cells[2:6])), float(cells[6]), delta=0.1)

    def test_only_takes_a_pattern_or_a_name(self):
        for only, names in [
            ("mixed-4+40", ["mixed-4+40"]),
            ("^mla|sparse", ["mla", "sparse"]),
            ("[[:alpha:]][l][a]$", ["mla"]),
        ]:
            rows = self.results(*BENCH, "--workloads", EVERY_KEY, "--only", only)
            self.assertEqual([row["workload"] for row in rows], names)


class Comparing(BenchTest):
    def compare(self, old, *words, row=ROW, **options):
        old = self.file("old.csv", old)
        return self.attn(*self.workloads([row]), "--compare", old, *words, **options)

    def test_a_slowdown_fails_and_is_named(self):
        self.assertIn(
            "regression: a took 0.01",
            self.compare("gpu,workload,us\nX,a,0.01", status=1, DEVICE_NAME="X"),
        )
        self.compare("gpu,workload,us\nX,a,1e9", DEVICE_NAME="X")
        self.compare("gpu,workload,us\nX,a,0.01", "--noise", "1e12", DEVICE_NAME="X")

    def test_a_lost_row_is_a_regression(self):
        output = self.compare("gpu,workload,us\nX,a,1e9", status=1, DEVICE_NAME="X", FAULT="refuse")
        self.assertIn("now has no valid time", output)

    def test_it_reads_what_it_writes(self):
        row = {**ROW, "name": 'a, "b"'}
        self.results(*self.workloads([row]))
        old = (self.folder / "out.csv").read_text()
        self.assertIn("0 of the 1 rows", self.compare(old, "--noise", "1e12", row=row))

    def test_no_name_becomes_a_formula(self):
        for name in ["=1+1", "+1", "-1", "@A1", "'=1"]:
            row = {**ROW, "name": name}
            (written,) = self.results(*self.workloads([row]))
            self.assertEqual(written["workload"], "'" + name)
            old = (self.folder / "out.csv").read_text()
            self.assertIn("0 of the 1 rows", self.compare(old, "--noise", "1e12", row=row))

    def test_times_of_another_method_are_not_compared(self):
        output = self.compare("gpu,workload,us,method\nX,a,1e9,in-model", status=2, DEVICE_NAME="X")
        self.assertIn("by the in-model method, and this run is back-to-back", output)
        output = self.compare("gpu,workload,us\nX,a,1e9", DEVICE_NAME="X")
        self.assertIn("names no method", output)
        output = self.compare("gpu,workload,us,separated_us\nX,a,1e9,", DEVICE_NAME="X")
        self.assertNotIn("method", output)

    def test_files_as_spreadsheets_save_them(self):
        for old in [
            "\ufeffgpu,workload,us\r\nX,a,0.02\r\n",
            "gpu,workload,us,message\nX,a,0.02\n",
            "Last week\n\nUS; Workload; GPU\n0,02;a;X\n;;\n",
            'gpu\tworkload\tus\r"X"\t"a"\t"0.02"\r',
        ]:
            self.assertIn("a took 0.02 us", self.compare(old, status=1, DEVICE_NAME="X"))

    def test_bad_files(self):
        for old, message in [
            ("gpu,workload,us\nX,a,1".encode("utf-16"), "save it as UTF-8, not as UTF-16"),
            ("gpu,workload,us\nX,\xe9,1\nX,a,1".encode("cp1252"), "line 2 is not UTF-8"),
            ("gpu,workload\nX,a", "no line names each of the columns"),
            ("gpu,workload,us\nX,a,fast", 'line 2: us is "fast"'),
            ('gpu,workload,us\nX,a,"1,234"', 'line 2: us is "1,234"'),
            ("gpu,workload,us,method\nX,a,12", "line 2 is cut short"),
            ("gpu,workload,us\nX,a,1,5", "line 2 has more cells"),
            ('gpu,workload,us\nX,"b,1\nX,a,1', "line 2: a quote is never closed"),
            ("gpu,workload,us\nX,a,1\nX,a,2", "line 3 is a second time for a"),
            ("gpu,workload,us\nh200,a,1", "no times for this device, X; it has h200"),
            ("gpu,workload,us\nX,,1", "its gpu or workload is empty"),
            ("gpu,workload,us\nX,b,1", "no time for any of the chosen"),
        ]:
            self.assertIn(message, self.compare(old, status=2, DEVICE_NAME="X"))


class BadInput(BenchTest):
    def test_files_as_editors_save_them(self):
        text = json.dumps([dict(reversed(ROW.items()))], indent=1).replace("\n", "\r\n")
        for content in ["\ufeff" + text, "// mine\n" + text]:
            (row,) = self.results(*self.workloads(content))
            self.assertEqual(row["bytes"], str(2 * 40 * 2 * 128 * 2 + 2 * 2 * 128 * 2))

    def test_bad_rows(self):
        for change, message in [
            ({"windw": 4}, 'row 1 (a): unknown key "windw"; did you mean "window"?'),
            ({"q_heads": None}, 'the key "q_heads" is missing'),
            ({"q_heads": "2"}, 'q_heads is "2", but must be a whole number'),
            ({"page": 1.5}, "page is 1.5"),
            ({"window": 2**32}, "window is 4294967296"),
            ({"sinks": "no"}, "must be true or false"),
            ({"kv_heads": 3}, "kv_heads must divide q_heads"),
            ({"kv_dtype": "int8"}, 'unknown type "int8"'),
            ({"layout": "DNH"}, "must be NHD or HND or packed"),
            ({"requests": []}, "at least one"),
            ({"requests": [1, 1, 40]}, "must be [count, query length, KV length]"),
            ({"requests": [[1, 9, 8]]}, "the KV length includes the queries"),
            ({"requests": [[2**30, 1, 8]]}, "more than 1048576 requests"),
            ({"padded_requests": 1}, "padded_requests is 1"),
            ({"padded_tokens": 2**30}, "more than 16777216 query tokens"),
            ({"shared_prefix": 8}, "multiple of page"),
            ({"name": "a\nb"}, "the name has a line break"),
            ({"name": "a\0b"}, "row 1: the name has a line break or another control character"),
            ({"baseline": "z"}, "not the name of an earlier row"),
        ]:
            self.refuses(message, *self.workloads([{**ROW, **change}]))

    def test_bad_files(self):
        for content, message in [
            ("", "not valid JSON"),
            (json.dumps([ROW]).encode("utf-16"), "save it as UTF-8, not as UTF-16"),
            ("[\n{", "line 2"),
            ("[" * 100000, "nested more than"),
            ([], "lists no workloads"),
            (ROW, "must be a list"),
            ([ROW, ROW], "row 2 (a): an earlier row has the same name"),
            ('[{"page": 1, "page": 2}]', '"page" appears twice'),
        ]:
            self.refuses(message, *self.workloads(content))
        self.refuses("No such file", *BENCH, "--workloads", self.folder / "absent.json")
        self.refuses("Is a directory", *BENCH, "--workloads", self.folder)

    def test_bad_flags(self):
        self.refuses('did you mean "--csv"', *BENCH, "--cvs", "x")
        self.refuses("--csv: 1 required OUT missing", *BENCH, "--csv")
        self.refuses("--once excludes --first-call", *BENCH, "--once", "--first-call")
        self.refuses("--only (:", *BENCH, "--only", "(")
        self.refuses('did you mean "prefill-8k"', *BENCH, "--only", "prefil-8k")
        self.refuses('--threads: "-1" is not a whole number', "bench", "--threads", "-1")
        self.refuses('unknown device "tpu"', "bench", "--device", "tpu")
        self.refuses("No such file", *self.workloads([ROW]), "--csv", self.folder / "no/out.csv")

    def test_a_bad_device_or_profile_is_bad_input_to_every_command(self):
        rows = ("--workloads", self.file("rows.json", [ROW]))
        absent = str(self.folder / "absent.profile")
        for words in [
            ("bench", *rows),
            ("bench", *rows, "--once"),
            ("bench", *rows, "--first-call"),
            ("check",),
            ("explain", *rows),
            ("replay", ROOT / "tests/files/v1.capture"),
        ]:
            self.refuses("device_index is 3", *words, "--device", "cpu:3")
            output = self.attn(*words, "--device", "cpu", status=2, ATTN_PROFILE=absent)
            self.assertIn(f"cannot read {absent}", output)
        self.refuses("device_index is 3", "tune", *rows, "--output", absent, "--device", "cpu:3")

    def test_no_input_is_overwritten(self):
        words = self.workloads([ROW])
        self.refuses("would overwrite", *words, "--csv", words[-1])
        self.assertEqual(json.loads(words[-1].read_text()), [ROW])
        kept = self.file("kept.csv", "kept")
        self.refuses("matches no row", *words, "--csv", kept, "--only", "z")
        self.assertEqual(kept.read_text(), "kept")
        stored = (ROOT / "tests/files/v1.profile").read_bytes()
        profile = self.file("my.profile", stored)
        self.refuses("would overwrite", *words, "--csv", profile, "--profile", profile)
        output = self.attn(*words, "--csv", profile, status=2, ATTN_PROFILE=str(profile))
        self.assertIn("would overwrite", output)
        self.assertEqual(profile.read_bytes(), stored)


if __name__ == "__main__":
    main()
