"""Summaries of a sweep's results."""

from collections import Counter, defaultdict

from tools.sweep import exceptions
from tools.sweep.modes import STATUSES

_FINE = ("ok", "strides", "skipped")


def excuse(row):
    return exceptions.reason_for(row["op"], row["dtype"], row["mode"])


def failures(rows):
    return [row for row in rows if row["status"] not in _FINE and not excuse(row)]


def _tried(rows):
    return [row for row in rows if row["status"] != "skipped"]


def _share(rows):
    good = sum(row["status"] in _FINE for row in rows)
    return f"{good}/{len(rows)} {good / len(rows):.1%}" if rows else "-"


def _values(rows, column):
    return list(dict.fromkeys(row[column] for row in rows))


def shares(rows):
    """Rows of a table: the entries that ran on the device and gave the CPU's answer, by dtype and mode."""
    rows = _tried(rows)
    modes = _values(rows, "mode")
    table = [["dtype", *modes]]
    for dtype in _values(rows, "dtype"):
        table.append([dtype, *(_share([r for r in rows if (r["dtype"], r["mode"]) == (dtype, m)]) for m in modes)])
    return table


def summary(rows, most):
    lines = []
    for status in STATUSES[:-2]:
        groups = defaultdict(list)
        for row in rows:
            if row["status"] == status and not excuse(row):
                groups[row["detail"] if status == "fallback" else row["op"]].append(row)
        if groups:
            lines.append(f"== {status}: {len(groups)}")
        for title, group in sorted(groups.items(), key=lambda item: -len(item[1]))[:most]:
            if status == "fallback":
                lines.append(f"{title} <- {' '.join(_values(group, 'op')[:4])} ({len(group)} cases)")
            else:
                where = f"{','.join(_values(group, 'dtype'))}; {','.join(_values(group, 'mode'))}"
                lines.append(f"{title} [{where}] {group[0]['detail'][:260]}")
    lines.append("== native and right")
    lines += ["".join(f"{cell:16}" for cell in row).rstrip() for row in shares(rows)]
    counts = Counter("excepted" if row["status"] not in _FINE and excuse(row) else row["status"] for row in rows)
    return "\n".join([*lines, ", ".join(f"{count} {status}" for status, count in counts.most_common())])


def _markdown(table):
    return [f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:])]


def page(rows, machine):
    """The manual's page of supported ops."""
    by_op = defaultdict(list)
    for row in _tried(rows):
        by_op[row["op"]].append(row)
    table = [["Op", "Dtypes", "Gradients", "Exceptions"]]
    for op, group in sorted(by_op.items()):
        native = [row["dtype"] for row in group if row["mode"] == "forward" and row["status"] in _FINE]
        gradients = [row["status"] in _FINE for row in group if row["mode"] == "gradients"]
        bad = [row for row in group if row["status"] not in _FINE]
        notes = dict.fromkeys(excuse(r) or f"{r['dtype']} {r['mode']}: {r['status']}." for r in bad)
        verdict = "yes" if gradients and all(gradients) else "some" if any(gradients) else ""
        table.append([f"`{op}`", " ".join(native), verdict, " ".join(notes)])
    left_out = [f"- `{pattern}`: {reason}" for pattern, reason in exceptions.OUT_OF_SCOPE.items()]
    introduction = (
        f"`python -m tools.sweep --page` wrote this page from a run on {machine}. The sweep compares the entries of\n"
        "PyTorch's OpInfo catalogue with the CPU, with the fallback off, in each dtype that the CPU supports.\n"
        "An entry counts if it ran on the device and gave the CPU's answer for every sample tried."
    )
    parts = [["# Supported ops"], [introduction], _markdown(shares(rows)), ["Left out:"], left_out, _markdown(table)]
    return "\n\n".join("\n".join(part) for part in parts) + "\n"
