"""attn replay, on the stored capture and on changed copies of it."""

import json
import struct
import zlib

from command import ROOT, CommandTest, main

STORED = ROOT / "tests/files/v1.capture"
REPLAY = ("replay", "--device", "cpu")


class Replay(CommandTest):
    def changed(self, old, new):
        """A sound file that has other bytes in one place."""
        body = STORED.read_bytes()[:-4]
        self.assertEqual(body.count(old), 1)
        body = body.replace(old, new)
        return self.file("changed", body + struct.pack("<I", zlib.crc32(body)))

    def test_the_stored_capture_is_right_on_the_default_device(self):
        output = self.attn("replay", STORED)
        self.assertIn("compared  4 of 4 queries", output)
        self.assertRegex(output, r"replay    right.*\nrecorded  right")
        self.assertRegex(output, r"time      [\d.]+ us")

    def test_flags_choose_the_kernel_and_its_splits(self):
        output = self.attn(*REPLAY, STORED, "--decode-kernel", "cpu_decode", "--split-keys", 256)
        self.assertRegex(output, r"replayed  on CPU .* splits of 256 keys")
        output = self.attn(*REPLAY, STORED, "--decode-kernel", "sm90_decode", status=1)
        self.assertIn("it needs a CUDA device", output)

    def test_a_kernel_that_is_gone_gives_way_to_the_best(self):
        output = self.attn(*REPLAY, self.changed(b"cpu_decode", b"old_decode"))
        self.assertRegex(output, r"by old_decode\n(.*\n)*replayed .* by cpu_decode")

    def test_a_wrong_kernel_is_told_from_a_wrong_recording(self):
        output = self.attn(*REPLAY, STORED, FAULT="wrong", status=1)
        self.assertRegex(output, r"replay    WRONG.*\n +request 0, queries 0\nrecorded  right")
        self.assertIn("bits      differ", output)
        self.assertIn(
            "replay    WRONG: error inf", self.attn(*REPLAY, STORED, FAULT="idle", status=1)
        )

        sinks = [struct.pack("<2f", first, float("-inf")) for first in (0.5, 4)]
        output = self.attn(*REPLAY, self.changed(*sinks), status=1)
        self.assertRegex(output, r"replay    right.*\nrecorded  WRONG.*LSE differs")
        self.assertIn("request 1, queries 0-2", output)

    def test_bad_metadata_is_shown_as_a_fault(self):
        path = self.changed(struct.pack("<2q", 19, 6), struct.pack("<2q", 19, 65))
        output = self.attn(*REPLAY, path, status=1)
        self.assertIn("replay    FAULT: request 1: its KV length", output)

    def test_json(self):
        shown = json.loads(self.attn("replay", "--json", STORED))
        self.assertEqual(shown["plan"]["q_dtype"], "f16")
        self.assertEqual(shown["batch"]["kv_lens"]["values"], [19, 6])
        self.assertEqual(shown["pages"]["original_ids"], [4, 7, 2, 5, 8, 3])
        self.assertEqual(shown["sinks"], [0.5, "-inf", 1, 2])
        self.assertNotIn("data", shown["q"])
        odd = self.changed(b"cpu_decode", b'"\\\xff_decode')
        self.assertIsNone(json.loads(self.attn("replay", "--json", odd))["choice"]["decode_kernel"])

    def test_a_capture_of_select(self):
        stored = STORED.with_name("select.capture")
        output = self.attn("replay", stored)
        self.assertRegex(output, r"plan      attn_select: .*q_heads 2, ")
        self.assertRegex(output, r"replay    right\nrecorded  right\n.*\ntime .* one attn_select")
        self.assertEqual(json.loads(self.attn("replay", "--json", stored))["plan"]["top_k"], 4)
        self.refuses("no split settings", "replay", stored, "--split-keys", 64)
        self.refuses("is truncated", "replay", self.file("cut", stored.read_bytes()[:999]))

    def test_a_capture_of_recur(self):
        stored = STORED.with_name("recur.capture")
        output = self.attn(*REPLAY, stored)
        self.assertRegex(output, r"plan      attn_recur: .*dim_k 4, ")
        self.assertRegex(output, r"replay    right.*\nrecorded  right.*\n.*\ntime .* attn_recur")
        self.assertEqual(json.loads(self.attn("replay", "--json", stored))["plan"]["dim_v"], 4)
        self.refuses("no split settings", "replay", stored, "--split-keys", 64)
        self.refuses("is truncated", "replay", self.file("cut", stored.read_bytes()[:999]))

    def test_bad_files_and_words(self):
        self.refuses("FILE is required", "replay")
        self.refuses('unknown argument "more"', "replay", STORED, "more")
        self.refuses("No such file", "replay", self.folder / "missing")
        self.refuses("is truncated", "replay", self.file("cut", STORED.read_bytes()[:999]))
        self.refuses("but a tuning profile", "replay", STORED.with_suffix(".profile"))


if __name__ == "__main__":
    main()
