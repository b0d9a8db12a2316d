"""Findings in the forms that CI systems read: JUnit XML and GitHub's annotations."""

import os
from pathlib import Path
from xml.etree import ElementTree

from checked_nccl._reports.saved import Frame, Report, own_frame
from checked_nccl._reports.wording import printable, printable_lines

_MOST_ANNOTATIONS = 4
_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def guilty_lines(report: Report) -> list[Frame]:
    """Where the suspects are; or, if that is not known, where the others wait for them."""
    located = [(r, frame) for r in report.calls + report.absent if (frame := own_frame(r.stack))]
    suspects = set(report.suspects)
    guilty = [frame for row, frame in located if not suspects.isdisjoint(row.ranks)]
    return list(dict.fromkeys(guilty or [frame for _, frame in located]))


def _in_repository(file: str) -> str:
    root = Path(os.getenv("GITHUB_WORKSPACE") or ".").resolve()
    path = Path(os.path.realpath(file))
    return printable(path.relative_to(root) if path.is_relative_to(root) else file)


def annotation(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{key}={text.translate(_IN_PROPERTY)}" for key, text in properties.items())
    return f"::{level} {listed}::{printable_lines(message).translate(_IN_MESSAGE)}"


def annotations(report: Report, *, fails: bool) -> list[str]:
    places = [
        {"file": _in_repository(frame.file), "line": str(frame.line)}
        for frame in guilty_lines(report)[:_MOST_ANNOTATIONS]
    ]
    level = "error" if fails else "warning"
    title = printable(report.headline)
    return [annotation(level, report.text, **place, title=title) for place in places or [{}]]


def junit(
    name: str, seconds: float, reports: list[Report], failing: list[Report], failure: str | None
) -> str:
    """One test case, so that a job keeps its name in a CI's history whatever is found.

    A `failing` report is a <failure>, and any other `failure` of the job an <error>.
    """
    errors = [] if failure else failing
    counts = {
        "tests": "1",
        "failures": str(int(bool(errors))),
        "errors": str(int(bool(failure))),
        "time": f"{seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="checked_nccl", skipped="0")
    case = ElementTree.SubElement(
        suite, "testcase", classname="checked_nccl", name=printable(name), time=counts["time"]
    )
    body = printable_lines("\n\n".join(report.text for report in reports))
    if errors:
        message, kind = printable(errors[0].headline), printable(errors[0].kind)
        for frame in guilty_lines(errors[0])[:1]:  # Not every schema lets a test case have these.
            message += f" ({_in_repository(frame.file)}:{frame.line})"
        ElementTree.SubElement(case, "failure", message=message, type=kind).text = body
    elif failure:
        ElementTree.SubElement(case, "error", message=printable(failure)).text = body
    elif reports:
        ElementTree.SubElement(case, "system-err").text = body
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
