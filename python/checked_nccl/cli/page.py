"""Writes reports and timelines as one HTML page that loads nothing."""

import base64
import hashlib
import html
from collections.abc import Collection
from importlib import resources

from checked_nccl._reports import stragglers
from checked_nccl._reports.saved import Call, Frame, Saved, Stack, Trace, own_frame
from checked_nccl._reports.stragglers import RankWaiting
from checked_nccl._reports.wording import counted, duration, printable, printable_lines, rank_list
from checked_nccl.cli import job_notes
from checked_nccl.cli.sources import Sources
from checked_nccl.cli.standstill import Line, Standstill, notice_text, standstills
from checked_nccl.cli.timeline import Cell, Step, Timeline, Track

_MOST_TRACKS = 24
_MOST_TIMELINES = 24
_MOST_OPEN = 3
_MOST_LIBRARY_FRAMES = 6
_VOTES = {
    "agreed": "the ranks agreed",
    "apart": "the ranks agreed, from different lines",
    "refused": "stopped",
    "open": "still waiting when the trace was saved",
}


class _Markup(str):
    """HTML. Any other string is text, and is escaped on its way into an element."""

    __slots__ = ()


def _element(tag: str, *children: str, **attributes: str) -> _Markup:
    """A trailing "_" in an attribute's name is dropped, and any other stands for "-"."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(value))}"'
        for key, value in attributes.items()
        if value
    )
    inner = "".join(
        child if isinstance(child, _Markup) else html.escape(printable(child)) for child in children
    )
    return _Markup(f"<{tag}{listed}>{inner}</{tag}>")


def _classes(**flags: object) -> str:
    return " ".join(name for name, wanted in flags.items() if wanted)


def _facts(call: Call, rank: int) -> str:
    vote = (
        "ran as predicted"
        if call.passed and call.vote == "open"
        else _VOTES.get(call.vote, call.vote)
    )
    facts = [f"On rank {rank}: {vote}"]
    if call.bytes is not None:
        facts.append(counted(call.bytes, "byte"))
    if call.made_ns is not None:
        for verb, time in (("agreed", call.agreed_ns), ("ended", call.ended_ns)):
            if time is not None:
                facts.append(f"{verb} after {(time - call.made_ns) / 1e6:,.3f} ms")
    return "; ".join(facts) + "."


def _section(
    title: str, table: _Markup, rest: Collection[int], kind: str, unfolded: bool
) -> _Markup:
    return _element(
        "details",
        _element("summary", title),
        _element("div", table, class_="tracks"),
        _element("p", f"Not shown: {rank_list(rest)} (--all).", class_="faint") if rest else "",
        open="open" if unfolded else "",
        class_=kind,
    )


def _waiting_row(rank: RankWaiting, *, straggler: bool) -> _Markup:
    times = [group.waiting for group in rank.groups]
    share = min(sum(waiting.share for waiting in times), 1)
    sites = [site for waiting in times for site in waiting.sites]
    worst = max(sites, key=lambda site: site.seconds, default=None)
    return _element(
        "tr",
        _element("th", f"rank {rank.rank}{', straggler' * straggler}", scope="row"),
        _element("td", duration(sum(waiting.total_s for waiting in times))),
        _element("td", _element("meter", value=f"{share:.3f}"), f" {share:.0%}"),
        _element("td", f"{worst.op} at {worst.place}" if worst else ""),
        class_=_classes(suspect=straggler),
    )


def _waiting_times(traces: Collection[Trace], job: str) -> str:
    """A row for each rank, the stragglers first."""
    ranks = stragglers.in_traces(traces)
    if not ranks:
        return ""
    late = {rank for each in stragglers.find(ranks) for rank in each.ranks}
    ranks.sort(key=lambda each: (each.rank not in late, each.rank))
    heads = [_element("th", name, scope="col") for name in ("waited", "of its time", "most in")]
    rows = [_waiting_row(each, straggler=each.rank in late) for each in ranks]
    table = _element(
        "table",
        _element("thead", _element("tr", _element("td"), *heads)),
        _element("tbody", *rows),
    )
    return _section(f"time spent waiting for other ranks{job}", table, (), "waiting", bool(late))


class _Page:
    def __init__(self, sources: Sources, saved_ns: int | None, *, whole: bool) -> None:
        self.sources, self.saved_ns, self.whole = sources, saved_ns, whole
        self.sites: dict[tuple[Stack, Stack], str] = {}
        """The id of each stack's template, by the stack and where it parts from the others."""

    def frame(self, frame: Frame, *, parts: bool) -> _Markup:
        lines = [
            _element("mark" if number == frame.line else "span", f"{number:>5}  {text}")
            for number, text in self.sources.around(frame.file, frame.line).items()
        ]
        note = "" if lines else f"{frame.file} was not found. Name its folder with --source."
        if lines and self.saved_ns and self.sources.changed_after(frame.file, self.saved_ns):
            note = "This file has changed since the job ran."
        return _element(
            "div",
            _element("h4", str(frame), title=frame.file),
            _element("p", "The ranks' stacks part here.", class_="parts") if parts else "",
            _element("p", note, class_="faint") if note else "",
            _element("pre", *lines) if lines else "",
            class_=_classes(library=frame.library and not parts),
        )

    def frames(self, stack: Stack, parting: Stack) -> list[_Markup]:
        """Of a framework's many frames, those that made the call and those where it parted."""
        shown = [
            f
            for i, f in enumerate(stack)
            if not f.library or i < _MOST_LIBRARY_FRAMES or f in parting
        ]
        return [self.frame(frame, parts=frame in parting[:1]) for frame in shown]

    def templates(self) -> list[_Markup]:
        nothing = [_element("p", "No frame of the program's own.")]
        return [
            _element("template", *(self.frames(stack, parting) or nothing), id=id)
            for (stack, parting), id in self.sites.items()
        ]

    def button(self, texts: list[str], stack: Stack, parting: Stack, facts: str) -> _Markup:
        return _element(
            "button",
            _element("code", texts[0]),
            *(_element("small", text) for text in texts[1:]),
            data_site=self.sites.setdefault((stack, parting), f"site{len(self.sites)}"),
            data_facts=facts,
        )

    def state(self, line: Line) -> _Markup:
        texts = [str(text) for text in (line.call, own_frame(line.stack)) if text]
        facts = f"On {rank_list(line.ranks)}: {line.state}."
        return _element(
            "tr",
            _element("th", rank_list(line.ranks), scope="row"),
            _element("td", line.state),
            _element("td", self.button(texts, line.stack, (), facts) if texts else ""),
        )

    def standstill(self, standstill: Standstill) -> _Markup:
        lines, rest = standstill.shown(None if self.whole else _MOST_TRACKS)
        table = _element("table", _element("tbody", *map(self.state, lines)))
        return _section(standstill.title, table, rest, "standstill", True)

    def cell(self, cell: Cell, *, first: bool) -> _Markup:
        classes = _classes(odd=cell.odd, divergence=first, blank=not cell.call)
        if cell.call is None:
            return _element("td", cell.blank, class_=classes)
        facts = _facts(cell.call, cell.rank)
        button = self.button(cell.texts, cell.call.stack, cell.parting, facts)
        return _element("td", button, class_=classes)

    def track(self, track: Track, steps: list[Step]) -> _Markup:
        remarks = [counted(len(track.ranks), "rank")] if len(track.ranks) > 1 else []
        head = _element(
            "th",
            rank_list(track.ranks),
            _element("small", ", ".join(remarks + ["suspect"] * track.suspect)),
            scope="row",
            title=rank_list(track.ranks, len(track.ranks)),
        )
        cells = [self.cell(cell, first=s.first) for s, cell in zip(steps, track.cells, strict=True)]
        return _element("tr", head, *cells, class_=_classes(suspect=track.suspect))

    def timeline(self, timeline: Timeline, *, unfolded: bool) -> _Markup:
        heads = [_element("td", f"{timeline.left_out} earlier" if timeline.left_out else "")]
        for step in timeline.steps:
            note = _element("small", step.note)
            classes = _classes(divergence=step.first, trouble=step.trouble)
            heads.append(_element("th", step.name, note, scope="col", class_=classes))
        tracks, rest = timeline.shown(None if self.whole else _MOST_TRACKS)
        table = _element(
            "table",
            _element("thead", _element("tr", *heads)),
            _element("tbody", *(self.track(track, timeline.steps) for track in tracks)),
        )
        return _section(timeline.title, table, rest, "timeline", unfolded)


def _asset(name: str) -> tuple[_Markup, str]:
    """Its text, and the entry of a Content-Security-Policy that allows just that."""
    text = resources.files("checked_nccl.cli").joinpath(name).read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return _Markup(text), f"'sha256-{digest}'"


def render(saved: Saved, timelines: list[Timeline], sources: Sources, whole: bool) -> str:
    page = _Page(sources, max((t.saved_ns for t in saved.traces), default=None), whole=whole)
    by_weight = sorted(saved.reports, key=lambda report: report.warning)
    texts = [report.text for report in by_weight] + [notice_text(n, saved) for n in saved.notices]
    title = texts[0].partition("\n")[0] if texts else "checked_nccl: traces, and no reports"
    notes = [_element("p", line) for line in job_notes.lines(saved)]
    states = [page.standstill(each) for each in standstills(saved)]
    shown = timelines if whole else timelines[:_MOST_TIMELINES]
    tables: list[str] = [
        page.timeline(timeline, unfolded=index == 0 or (timeline.troubled and index < _MOST_OPEN))
        for index, timeline in enumerate(shown)
    ]
    if len(shown) < len(timelines):
        more = f"Not shown: {counted(len(timelines) - len(shown), 'table')} (--all)."
        tables.append(_element("p", more, class_="faint"))
    for job, traces in saved.jobs.items():
        tables.append(_waiting_times(traces.values(), f" in job {job}" * (len(saved.jobs) > 1)))
    reports = [
        _element("pre", _Markup(html.escape(printable_lines(text))), class_="report")
        for text in texts
    ]
    problems = [_element("p", problem, class_="problem") for problem in saved.problems]
    hint = _element("p", "Click a call to see its source.", class_="faint")
    (style, style_hash), (script, script_hash) = _asset("page.css"), _asset("page.js")
    policy = f"default-src 'none'; style-src {style_hash}; script-src {script_hash}"
    head = _element(
        "head",
        _Markup(
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        ),
        _element("title", title),
        _element("style", style),
    )
    body = _element(
        "body",
        _element("main", _element("h1", title), *notes, *states, *tables, *problems, *reports),
        _element("aside", hint, id="source", aria_live="polite"),
        *page.templates(),
        _element("script", script),
    )
    return f"<!doctype html>\n{_element('html', head, body, lang='en')}\n"
