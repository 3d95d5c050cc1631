"""The page's frame, and its tables of ops, checks and rules."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from circlefuse.ir import Model, Op
from circlefuse.names import shortened
from circlefuse.report import half_precision
from circlefuse.report.op_groups import advice
from circlefuse.report.page.figures import VERDICTS, headline, measurements, ops_by_kind
from circlefuse.report.page.graphs import Callees, draw
from circlefuse.report.page.marks import blamed_node, legend, mark_fallbacks, mark_times
from circlefuse.report.page.markup import Markup, folded, row, signed, table, tag, text, trend
from circlefuse.report.terminal import with_short_names
from circlefuse.report.text import cannot_run, hints
from circlefuse.report.verification import agreement, caveats, described
from circlefuse.rewrite import Journal

_Data = Mapping[str, Any]

_MOST_UNFOLDED_ROWS = 12


class Run(NamedTuple):
    source: Model
    result: Model
    journal: Journal
    report: _Data
    profile: _Data | None = None
    mismatch: str | None = None
    """Why the result was refused."""
    blames_last_rewrite: bool = False


def render_page(run: Run, title: str, callees: Callees) -> str:
    report, journal = run.report, run.journal
    drawing = draw(run.source, run.result, journal, callees)
    mark_fallbacks(drawing, report)
    if run.profile is not None:
        mark_times(drawing, run.profile)
    blamed = blamed_node(drawing, journal.patches[-1]) if run.blames_last_rewrite else None
    data = drawing.data | {"formulas": journal.formulas, "blamed": blamed}
    style, script = _asset("page.css"), _asset("pane.js") + _asset("page.js")
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
        title=text(title or "Optimization report"),
        target=text(report["target"]),
        headline="".join(headline(report, run.profile, is_refused=run.mismatch is not None)),
        notes="".join(_notes(run)),
        legend="".join(legend(drawing)),
        counts=_counts(report["before"], report["after"]),
        verification="".join(_verification(report["verification"])),
        measurements="".join(measurements(report)),
        applied=_applied(journal),
        declined="".join(_declined(journal, drawing.ids)) or tag("p", "None."),
        # Without "<", no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
    )


def _notes(run: Run) -> Iterator[str]:
    report, verification = run.report, run.report["verification"]
    if run.mismatch is not None:
        yield tag("p", tag("b", "Mismatch: "), run.mismatch, role="alert")
    for note in (*agreement(verification), *caveats(verification), *report["notes"], *hints(report)):
        yield tag("p", note, role="note")
    yield _unsupported(report)
    yield _beyond_half(report)


def _unsupported(report: _Data) -> str:
    if not (ops := report["unsupported"]):
        return ""
    return tag("section", tag("h2", cannot_run(report)), ops_by_kind(ops), *(tag("p", line) for line in advice(ops)))


def _beyond_half(report: _Data) -> str:
    found = report["half_precision"]
    if not (found and found["tensors"]):
        return ""
    listed = table(half_precision.HEADERS, (row(*cells) for cells in half_precision.rows_of(found)), "")
    is_open = len(found["tensors"]) <= _MOST_UNFOLDED_ROWS
    return tag("section", tag("h2", "Half precision"), folded(half_precision.verdict(found), listed, is_open))


def _counts(before: _Data, after: _Data) -> str:
    def counted(label: str, old: int, new: int, style: str = "") -> Markup:
        change = tag("td", signed(new - old, ","), class_=trend(old, new))
        return tag("tr", tag("td", label), tag("td", f"{old:,}"), tag("td", f"{new:,}"), change, class_=style)

    kinds = sorted(before["ops"] | after["ops"])
    rows = [counted(kind, before["ops"].get(kind, 0), after["ops"].get(kind, 0)) for kind in kinds]
    rows += [counted(key.replace("_", " "), before[key], after[key], "total") for key in ("compute_ops", "bytes")]
    return table(("Op", "Before", "After", "Change"), rows, "numbers")


def _verification(verification: _Data) -> Iterator[str]:
    def listed(checks: Iterable[_Data]) -> Markup:
        rows = (
            row(tag("b", VERDICTS[c["status"]], class_=c["status"]), c["subject"], c["runtime"], described(c))
            for c in checks
        )
        return table(("Result", "Subject", "Runtime", "Detail"), rows, "checks")

    if verification["model"]:
        yield listed(verification["model"])
    elif verification["status"] in ("skipped", "unchanged"):
        yield tag("p", "Verification was off." if verification["status"] == "skipped" else "Nothing was rewritten.")
    if checks := sorted(verification["rewrites"], key=lambda check: check["status"] == "passed"):
        passed = sum(check["status"] == "passed" for check in checks)
        summary = f"{passed} of {len(checks)} rewrites that were run one by one are verified"
        yield folded(summary, listed(checks), is_open=passed < len(checks))


def _applied(journal: Journal) -> str:
    def rule_with_formula(rule: str) -> Markup:
        return tag("div", tag("button", rule, data_search=rule), tag("small", journal.formulas.get(rule, "")))

    counts = Counter(patch.rule for patch in journal.patches).most_common()
    rows = [row(rule_with_formula(rule), f"{count:,}") for rule, count in counts]
    return table(("Rule", "Times"), rows, "numbers") if rows else tag("p", "None.")


def _declined(journal: Journal, ids: Mapping[Op, int]) -> Iterator[str]:
    by_rule: dict[str, list[Markup]] = {}
    for op, refusals in journal.refusals.items():
        for rule, _, name, reason, flag in refusals.values():
            link = tag("button", shortened(name), title=name, data_node=str(ids[op])) if op in ids else shortened(name)
            by_rule.setdefault(rule, []).append(row(link, with_short_names(reason), tag("code", flag or "")))
    for rule, rows in sorted(by_rule.items()):
        listed = table(("Op", "Reason", "Allowed by"), rows, "reasons")
        content = tag("div", tag("small", journal.formulas.get(rule, "")), listed)
        yield folded(f"{rule} ×{len(rows)}", content, is_open=len(journal.declined) <= _MOST_UNFOLDED_ROWS)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _hash(inlined: str) -> str:
    """Lets the browser run exactly this, and nothing that a name might have brought in."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inlined.encode()).digest()).decode()}'"
