"""Prints a table of what passed, from pytest's JUnit file: python scripts/count_passes.py FILE"""

import collections
import re
import sys
from xml.etree import ElementTree

counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
for case in ElementTree.parse(sys.argv[1]).iter("testcase"):
    programs = re.match(r"test_program\[(\w+)\.", case.attrib["name"])
    subject = (
        f"programs: {programs[1]}" if programs else case.attrib["classname"].split("test_")[-1]
    )
    tags = {child.tag for child in case}
    outcome = (
        "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
    )
    counts[subject][outcome] += 1

print("| tests | passed | failed | skipped |\n|---|---|---|---|")
for subject, count in [
    *sorted(counts.items()),
    ("all", sum(counts.values(), collections.Counter())),
]:
    print(f"| {subject} | {count['passed']} | {count['failed']} | {count['skipped']} |")
