"""Show where the ranks of a running job are, and who waits for whom."""

import argparse
import dataclasses
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from checked_nccl._reports import stragglers
from checked_nccl._reports.wording import printable
from checked_nccl.cli import discovery
from checked_nccl.cli.asking import Answer, NoAnswerError, ask
from checked_nccl.cli.discovery import FORMING, Listener, NoProcessError
from checked_nccl.cli.text import BOLD, positive, say, show, show_report

ANSWERED, UNANSWERED = 0, 1

_WATCH_S = 2
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: {ANSWERED} every job answered, {UNANSWERED} there is no job or one did not "
        "answer, 2 the command could not be carried out."
    )
    add = parser.add_argument
    add("--pid", type=positive, help="only the job of this rank, or of this launcher")
    add("--json", action="store_true", help="print one line of JSON")
    add("--watch", action="store_true", help=f"ask again every {_WATCH_S} s")


def _outcome(ranks: list[Listener]) -> Answer | str:
    try:
        return ask(ranks)
    except NoAnswerError as error:
        job = "a job that has not formed" if ranks[0].job == FORMING else f"job {ranks[0].job}"
        return f"no rank of {job} on this host answered: {error}"


def _completed(answer: Answer) -> dict[str, Any]:
    """The rank's document, with the stragglers in place of the times that show them."""
    found = stragglers.find(answer.status.waiting)
    text = answer.status.text.rstrip("\n")
    text += "\n" * bool(found) + "".join(f"\n  {printable(s)}" for s in stragglers.lines(found))
    kept = {key: value for key, value in answer.document.items() if key != "waiting"}
    listed = [dataclasses.asdict(each) | {"share": each.share} for each in found]
    return kept | {"text": text, "stragglers": listed}


def _print(documents: list[dict[str, Any]]) -> None:
    """Ranks whose job has not formed speak for themselves, so several get a line each."""
    forming = [document for document in documents if document.get("job") == FORMING]
    brief = forming if len(forming) > 1 else []
    whole = [document for document in documents if document not in brief]
    for index, document in enumerate(whole):
        print(end="\n" if index else "")
        show_report(document["text"], colour=BOLD, stream=sys.stdout)
    print(end="\n" if whole and brief else "")
    for document in brief:
        show(printable(document["summary"]), sys.stdout)


def _look(options: argparse.Namespace) -> int:
    jobs = discovery.jobs(options.pid)
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        outcomes = list(pool.map(_outcome, jobs))
    documents = [_completed(each) for each in outcomes if isinstance(each, Answer)]
    problems = [each for each in outcomes if isinstance(each, str)]
    if not jobs and options.pid:
        problems = [f"neither process {options.pid} nor a descendant is a rank of a checked job"]
    elif not jobs:
        problems = ["you have no checked job on this host"]
    if options.json:
        # GitHub's runner obeys "##[" wherever it turns up.
        print(json.dumps({"jobs": documents}).replace("##[", "##\\u005b"), flush=True)
    else:
        if options.watch:
            print(end=_CLEAR_SCREEN if sys.stdout.isatty() else "\n", flush=True)
        _print(documents)
    for problem in problems:
        say(problem)
    return UNANSWERED if problems else ANSWERED


def main(options: argparse.Namespace) -> int:
    began = time.monotonic()
    status = _look(options)
    while options.watch:
        time.sleep(max(began + _WATCH_S - time.monotonic(), 0))
        began = time.monotonic()
        try:
            _look(options)
        except NoProcessError:
            say(f"process {options.pid} has ended")
            return ANSWERED
    return status
