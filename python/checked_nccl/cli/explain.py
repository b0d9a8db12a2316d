"""Show saved reports again, with the ranks' last calls side by side."""

import argparse
import itertools
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

from checked_nccl._reports.saved import Saved, own_frame
from checked_nccl._reports.wording import counted, printable, rank_list
from checked_nccl.cli import job_notes, page, perfetto
from checked_nccl.cli.sources import Sources
from checked_nccl.cli.standstill import Standstill, notice_text, standstills
from checked_nccl.cli.text import (
    BOLD,
    RED,
    YELLOW,
    UsageError,
    paint,
    positive,
    say,
    show,
    show_report,
    write_file,
)
from checked_nccl.cli.timeline import Cell, Timeline, Track, timelines

_MOST_TRACKS = 6
_MOST_TIMELINES = 4
_MOST_STATES = 8
_NARROWEST_TRACK = 26
_STEPS_ON_SCREEN, _STEPS_ON_PAGE = 6, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="DIR", help="report folders, or single files")
    add("--html", type=Path, metavar="FILE", help="write the timeline as one self-contained page")
    add("--perfetto", type=Path, metavar="FILE", help="write the traces for ui.perfetto.dev")
    add("--source", type=Path, metavar="DIR", help="where the job's code is, if it has moved")
    add("--last", type=positive, metavar="N", help="how many calls to show of each group")
    add("--all", action="store_true", help="show every group and every track")
    add("--suspect-hosts", action="store_true", help="print only the hosts that errors blame")


def _read(paths: list[Path]) -> Saved:
    files, saved = [], Saved()
    for path in paths:
        try:
            files += [path / name for name in os.listdir(path) if name.endswith(".json")]
        except NotADirectoryError:
            files.append(path)
        except OSError as error:
            saved.problems.append(f"{path} cannot be read: {error.strerror}")
    saved.load(files)
    present = {report.id for report in saved.reports}
    for job, traces in saved.jobs.items():
        world = range(max(trace.world_size for trace in traces.values()))
        if absent := [rank for rank in world if rank not in traces]:
            saved.problems.append(
                f"there is no trace of {rank_list(absent)}, such as "
                f"trace-{job}-rank{absent[0]}.json: "
                "a rank saves none if it is killed or paused, or if the finding does not reach it"
            )
        for id in sorted({id for trace in traces.values() for id in trace.reports} - present):
            saved.problems.append(f"the traces refer to report-{id}.json, which was not read")
    return saved


def _cell_lines(cell: Cell, width: int) -> list[str]:
    return [line for text in cell.texts for line in textwrap.wrap(printable(text), width)]


def _print_row(label: str, cells: list[tuple[list[str], str]], width: int) -> None:
    """Each cell is its lines and its colour."""
    for parts in itertools.zip_longest(*(lines for lines, _ in cells), fillvalue=""):
        line = label
        for part, (_, colour) in zip(parts, cells, strict=True):
            line += paint(part, colour, sys.stdout) if colour and part else part
            line += " " * (width + 3 - len(part))
        show(line.rstrip(), sys.stdout)
        label = " " * len(label)


def _print_tracks(timeline: Timeline, tracks: list[Track], margin: int, room: int) -> None:
    cells = [cell for track in tracks for cell in track.cells]
    widest = max(len(line) for cell in cells for line in _cell_lines(cell, room) or [""])
    width = max(min(widest, room // len(tracks) - 3), _NARROWEST_TRACK)
    heads = [(textwrap.wrap(rank_list(track.ranks), width), BOLD) for track in tracks]
    _print_row(" " * margin, heads, width)
    for index, step in enumerate(timeline.steps):
        mark = ">" if step.first else "!" if step.trouble else " "
        row = [track.cells[index] for track in tracks]
        texts = [(_cell_lines(cell, width), RED if cell.odd else "") for cell in row]
        _print_row(f"{mark} {step.name}".ljust(margin), texts, width)
        if step.trouble:
            note = printable(f"^ {step.note}")
            show(" " * margin + paint(note, RED if step.first else YELLOW, sys.stdout), sys.stdout)


def _print_timeline(timeline: Timeline, *, whole: bool) -> None:
    earlier = f"; {timeline.left_out} earlier are left out (--last)" if timeline.left_out else ""
    show(f"\n{paint(printable(timeline.title), BOLD, sys.stdout)}{earlier}", sys.stdout)
    margin = max(len(step.name) for step in timeline.steps) + 5
    room = max(shutil.get_terminal_size((120, 0)).columns - margin, _NARROWEST_TRACK + 3)
    tracks, rest = timeline.shown(None if whole else _MOST_TRACKS)
    across = room // (_NARROWEST_TRACK + 3)
    for start in range(0, len(tracks), across):
        print()
        _print_tracks(timeline, tracks[start : start + across], margin, room)
    if rest:
        print(f"\n  not shown: {rank_list(rest)} (--all)")


def _print_standstill(standstill: Standstill, *, whole: bool) -> None:
    show(f"\n{paint(printable(standstill.title), BOLD, sys.stdout)}\n", sys.stdout)
    lines, rest = standstill.shown(None if whole else _MOST_STATES)
    margin = max((len(rank_list(line.ranks)) for line in lines), default=0) + 5
    for line in lines:
        frame = own_frame(line.stack)
        texts = [
            printable(text) for text in (line.state, line.call, frame and f"at {frame}") if text
        ]
        _print_row(f"  {rank_list(line.ranks)}".ljust(margin), [(texts, "")], 0)
    if rest:
        print(f"\n  not shown: {rank_list(rest)} (--all)")


def _print(saved: Saved, last: int, *, whole: bool) -> None:
    texts = [(notice_text(notice, saved), YELLOW) for notice in saved.notices]
    texts += [(report.text, YELLOW if report.warning else RED) for report in saved.reports]
    for index, (text, colour) in enumerate(texts):
        print(end="\n" if index else "")
        show_report(text, colour=colour, stream=sys.stdout)
    if not texts:
        print("There are no reports, only traces.")
    for standstill in standstills(saved):
        _print_standstill(standstill, whole=whole)
    if notes := job_notes.lines(saved):
        show("\n" + "\n".join(map(printable, notes)), sys.stdout)
    every = timelines(saved, last)
    shown = every if whole else every[:_MOST_TIMELINES]
    for timeline in shown:
        _print_timeline(timeline, whole=whole)
    if rest := every[len(shown) :]:
        troubled = sum(timeline.troubled for timeline in rest)
        print(f"\nnot shown: {counted(len(rest), 'table')}, {troubled} with a divergence (--all)")


def _print_suspect_hosts(saved: Saved) -> None:
    """As `sbatch --exclude` takes them. A script passes this on, so it holds only plain names."""
    hosts = {host for report in saved.errors for host in report.suspect_hosts}
    plain = sorted(host for host in hosts if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", host))
    for host in sorted(hosts.difference(plain)):
        say(f"warning: {host!r} is left out, as it is not a host's name")
    if plain:
        print(",".join(plain))


def main(options: argparse.Namespace) -> int:
    if options.source and not options.source.is_dir():
        raise UsageError(f"--source {options.source} is not a folder")
    saved = _read(options.paths)
    for problem in saved.problems:
        say(f"warning: {problem}")
    if options.suspect_hosts and (options.html or options.perfetto):
        raise UsageError(
            "--suspect-hosts writes no file, so it takes neither --html nor --perfetto"
        )
    if options.suspect_hosts and all(path.exists() for path in options.paths):
        _print_suspect_hosts(saved)
        return 0
    if options.suspect_hosts or not (saved.reports or saved.notices or saved.jobs):
        raise UsageError(f"no reports or traces in {', '.join(map(str, options.paths))}")
    # The files come first, as the reader of the text may stop early.
    if options.html:
        shown = timelines(saved, options.last or _STEPS_ON_PAGE)
        write_file(options.html, page.render(saved, shown, Sources(options.source), options.all))
        say(f"wrote {options.html}")
    if options.perfetto and saved.jobs:
        write_file(options.perfetto, perfetto.render(saved))
        say(f"wrote {options.perfetto}")
    _print(saved, options.last or _STEPS_ON_SCREEN, whole=options.all)
    if options.perfetto and not saved.jobs:
        raise UsageError(f"{options.perfetto} was not written: it needs traces, and there are none")
    return 0
