"""The results of `compare.py` as tables and a plot."""

import platform
import re
from pathlib import Path
from statistics import median

from common import CORES, released

HEADINGS = {"adm": "The ADM crop", "deit": "DeiT", "dino": "DINO", "movi": "MOVi", "png_point_maps": "PNG point maps"}
COLOURS, PEER_COLOUR = {"viewgrain": "#1f6fb2", "release": "#9cc3e4", "floor": "#ddd"}, "#e0922f"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores of {model[1] if model else platform.machine()}, Python {platform.python_version()}"


def has_faults(results):
    """A peer may be absent. We may not, and no output may differ."""
    rows = [item for result in results["workloads"].values() for item in result.get("loaders", {}).items()]
    return any(
        row.get("differs") or ("absent" in row and name.startswith(("viewgrain", "floor"))) for name, row in rows
    )


def heading(workload):
    return HEADINGS.get(workload, workload.replace("_", " ").capitalize())


def table(titles, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def spread(values, digits=0):
    return f"{min(values):,.{digits}f} to {max(values):,.{digits}f}"


def _loaders(loaders):
    def cells(name, row):
        if "absent" in row:
            return [name, f"Absent: {row['absent'].replace('|', '/')}", *[""] * 6]
        output = f"**differs** in {', '.join(row['differs'])}" if row.get("differs") else "agrees"
        return [
            name,
            row["version"],
            f"{median(row['rates']):,.0f}",
            spread(row["rates"]),
            f"{median(row['cpu']) * 1e3:.3g}",
            f"{row['peak'] / 1e6:,.0f}",
            f"{row['first']:.1f}",
            output if "summary" in row else "",
        ]

    titles = ["Loader", "Version", "Items/s", "Range", "CPU ms an item", "Peak MB", "First batch, s", "Output"]
    return table(titles, [cells(name, row) for name, row in loaders.items()])


def _verdict(ratio, at_least, aim):
    if at_least is None:
        return ""
    return "the aim" if aim and ratio >= aim else "the least" if ratio >= at_least else "**neither**"


def _ratio(ours, theirs, at_least, aim):
    bounds = "; ".join(f"{figure:g}" for figure in (at_least, aim) if figure)
    if not theirs.get("rates"):
        return "Absent" if "absent" in theirs else "", "", bounds, ""
    ratio = median(ours) / median(theirs["rates"])
    by_round = [a / b for a, b in zip(ours, theirs["rates"], strict=True)]
    return f"{ratio:.2f}", spread(by_round, 2), bounds, _verdict(ratio, at_least, aim)


def _ratios(workload, result):
    loaders = result["loaders"]
    rates = {name: row["rates"] for name, row in loaders.items() if row.get("rates")}
    for ours, pattern, at_least, aim, floor, release_bounds in result["targets"]:
        if ours not in rates:
            continue
        peers = [name for name in loaders if re.match(pattern, name)]
        peer = max(peers, key=lambda name: median(rates.get(name, [0])), default="")
        yield (
            f"{workload}{ours.removeprefix('viewgrain')}",
            peer,
            *(_ratio(rates[ours], loaders[peer], at_least, aim) if peer else [""] * 4),
            *_ratio(rates[ours], loaders.get(released(ours), {}), *release_bounds),
            f"{median(rates[floor]) / median(rates[ours]):.2f}" if floor in rates else "",
        )


def _containers(containers):
    measures = "read warm", "read cold", "recipe warm", "recipe cold"
    titles = ["Container", "MB", *(f"{measure.capitalize()}, items/s" for measure in measures), "MB fetched cold"]
    rows = [
        [
            name,
            f"{row['bytes'] / 1e6:,.0f}",
            *(f"{median(row[measure]):,.0f} ({spread(row[measure])})" for measure in measures),
            f"{median(row['fetched']) / 1e6:,.0f}",
        ]
        for name, row in containers.items()
    ]
    return table(titles, rows)


def markdown(results):
    workloads = results["workloads"]
    parts = [f"{results['machine']}. Medians of {results['rounds']} rounds of {results['seconds']:g} s."]
    ratios = [row for name, result in workloads.items() if "loaders" in result for row in _ratios(name, result)]
    judged = "Range by round", "At least; aim", "Reaches"
    titles = ["Workload", "Against", "Ratio", *judged, "Against the release", *judged, "Our time over the floor's"]
    parts += [table(titles, dict.fromkeys(ratios))] if ratios else []
    for name, result in workloads.items():
        body = _loaders(result["loaders"]) if "loaders" in result else _containers(result["containers"])
        parts += [f"### {heading(name)}", f"On {result['data']}.", body]
    return "\n\n".join(parts) + "\n"


def plot(results, path):
    from matplotlib.figure import Figure

    panels = {}
    for name, result in results["workloads"].items():
        panels[name] = {title: row["rates"] for title, row in result.get("loaders", {}).items() if row.get("rates")}
        for title, row in result.get("containers", {}).items():
            panels[name] |= {f"viewgrain, {title}, {state}": row[f"recipe {state}"] for state in ("warm", "cold")}
    heights = [len(rates) + 2 for rates in panels.values()]
    figure = Figure((10, 0.6 + 0.26 * sum(heights)), layout="constrained")
    figure.suptitle(f"Items a second, median and range: {results['machine']}")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rates) in zip(all_axes, panels.items(), strict=True):
        for place, (title, values) in enumerate(rates.items()):
            colour = COLOURS.get(title.split(",")[0], PEER_COLOUR)
            middle = median(values)
            axes.barh(title, middle, color=colour, xerr=[[middle - min(values)], [max(values) - middle]])
            axes.text(max(values), place, f"  {middle:,.0f}", va="center")
        axes.set_title(heading(name), loc="left")
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
