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


def _exceptions(rows):
    groups = defaultdict(list)
    for row in rows:
        if row["status"] not in _FINE:
            groups[excuse(row) or f"Not explained ({row['status']})."].append(row)
    table = [["Entries", "Dtypes", "Modes", "Reason"]]
    for reason, group in sorted(groups.items(), key=lambda item: min(_values(item[1], "op"))):
        names = " ".join(f"`{op}`" for op in sorted(_values(group, "op")))
        table.append([names, ", ".join(_values(group, "dtype")), ", ".join(_values(group, "mode")), reason])
    return table + [[f"`{pattern}`", "all", "not tried", why] for pattern, why in exceptions.OUT_OF_SCOPE.items()]


def _entries(rows):
    by_op, dtypes = defaultdict(list), _values(rows, "dtype")
    for row in rows:
        by_op[row["op"]].append(row)

    def passed(group, mode):
        fine = {row["dtype"] for row in group if row["mode"] == mode and row["status"] in _FINE}
        return "all" if len(fine) == len(dtypes) > 1 else " ".join(_short(each) for each in dtypes if each in fine)

    entries = sorted(by_op.items())
    return [["Entry", "Forward", "Gradients"]] + [
        [f"`{op}`", passed(group, "forward"), passed(group, "gradients")] for op, group in entries
    ]


def _short(dtype):
    return dtype.replace("float", "f").replace("complex", "c").replace("int", "i")


def page(rows, machine):
    """The manual's page of supported ops."""
    rows = _tried(rows)
    introduction = [
        f"`python -m tools.sweep --page` wrote this page from a run on {machine}.",
        "It compares the entries of PyTorch's OpInfo catalogue with the CPU, with the fallback off, in each dtype that",
        "the CPU supports. An entry counts if it ran on the device and gave the CPU's answer for every sample tried.",
        "The exceptions below count against it. [Checking against the CPU](coverage.md) gives the method.",
    ]
    parts = [["# Supported ops"], introduction, _markdown(shares(rows))]
    parts += [["## Exceptions"], _markdown(_exceptions(rows)), ["## Entries"], _markdown(_entries(rows))]
    return "\n\n".join("\n".join(part) for part in parts) + "\n"
