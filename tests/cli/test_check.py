"""attn check fails when it could not check."""

from command import CommandTest, main

CHECK = ("check", "--device", "cpu", "--kernel", "cpu_prefill")


class Check(CommandTest):
    def test_a_case_for_another_kernel_is_skipped(self):
        output = self.attn(*CHECK, "--only", "/(sixteen-queries|one-tile)$")
        self.assertIn("1 passed, 0 failed, 1 skipped", output)

    def test_an_unknown_kernel_is_a_bad_flag(self):
        self.refuses('did you mean "cpu_decode"', *CHECK, "--kernel", "cpu_decod")

    def test_only_skips_are_a_failure(self):
        output = self.attn(*CHECK, "--only", "/sixteen-queries$", status=1)
        self.assertIn("Nothing was checked", output)

    def test_a_case_that_no_kernel_serves_is_a_failure(self):
        only = "/(sixteen-queries|one-tile|random-1)$"
        output = self.attn(*CHECK, "--only", only, status=1, FAULT="refuse")
        self.assertIn("0 passed, 3 failed, 0 skipped", output)

    def test_the_gated_delta_rule_is_checked(self):
        only = "^cpu_recur/(draft-tree|random-1)$"
        output = self.attn("check", "--device", "cpu", "--only", only)
        self.assertIn("2 passed, 0 failed, 0 skipped", output)

    def test_the_indexers_are_checked(self):
        only = "^cpu_select/(expanded-groups|blocks|random-1)$"
        output = self.attn("check", "--device", "cpu", "--only", only)
        self.assertIn("3 passed, 0 failed, 0 skipped", output)


if __name__ == "__main__":
    main()
