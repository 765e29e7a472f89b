"""Adds up the results of every test runner, from ctest JUnit reports (.xml) and plain logs."""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

OUTCOMES = {
    "passed": "passed",
    "pass": "passed",
    "failed": "failed",
    "fail": "failed",
    "error": "failed",
    "errors": "failed",
    "skipped": "skipped",
    "skip": "skipped",
    "ignored": "skipped",
}
CMOCKA = re.compile(r"^\[ +(PASSED|FAILED|SKIPPED) +\] (?:\S+: )?(\d+) test\(s\)", re.MULTILINE)
GO = re.compile(r"^--- (PASS|FAIL|SKIP): ", re.MULTILINE)
# The closing lines of cargo and pytest, and the same words from any other script.
CLOSING = re.compile(r"^(?:test result: .*|=* ?\d+ (?:passed|failed|skipped).*)$", re.MULTILINE)
TOTAL = re.compile(r"(\d+) (passed|failed|skipped|ignored|errors?)\b")


def count_log(log: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, number in CMOCKA.findall(log):
        counts[OUTCOMES[word.lower()]] += int(number)
    for word in GO.findall(log):
        counts[OUTCOMES[word.lower()]] += 1
    for line in CLOSING.findall(log):
        for number, word in TOTAL.findall(line):
            counts[OUTCOMES[word]] += int(number)
    return counts


def count_ctest(report: Path) -> Counter[str]:
    """Counts the tests inside each program. One that reports none, or crashes, counts as one."""
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        inside = count_log(case.findtext("system-out", ""))
        if case.find("failure") is not None:
            inside["failed"] = max(inside["failed"], 1)
        elif not any(inside.values()):
            inside["passed" if case.get("status") == "run" else "skipped"] = 1
        counts += inside
    return counts


def main(paths: list[Path]) -> None:
    counts: Counter[str] = Counter()
    for path in paths:
        is_ctest = path.suffix == ".xml"
        counts += count_ctest(path) if is_ctest else count_log(path.read_text(errors="replace"))
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
