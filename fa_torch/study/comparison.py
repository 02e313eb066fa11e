"""A page that compares the best settings of several runs."""

from collections.abc import Sequence
from pathlib import Path

from fa_torch.config import text
from fa_torch.report.elements import Element, Page, Plot, TextTable, number, read_page
from fa_torch.report.html import write_page
from fa_torch.study.folder import Run, read_record
from fa_torch.study.outputs import COMPARISON_TITLE, check_comparison_path
from fa_torch.study.paired_runs import compare_in_pairs


def _best_curves(runs: Sequence[Run], pages: Sequence[Page]) -> list[Element]:
    plots: dict[str, Plot] = {}
    for run, page in zip(runs, pages, strict=True):
        for plot in page.exhibits:
            if isinstance(plot, Plot) and plot.name.startswith("curve_"):
                blank = plot.model_copy(update={"series": [], "caption": "Each run's best setting with this curve."})
                best = plot.series[0].model_copy(update={"label": str(run.path)})
                plots.setdefault(plot.name, blank).series.append(best)
    return list(plots.values())


def compare(runs: Sequence[Run], path: Path) -> Page:
    check_comparison_path(path)
    pages, names = [read_page(run.path) for run in runs], [str(run.path) for run in runs]
    found = [run.summary["best"]["metrics"] for run in runs]

    def cell(metrics: dict[str, float], name: str) -> str:
        value, low, high = (metrics.get(name + end) for end in ("", "_low", "_high"))
        interval = f" ({number(low)} to {number(high)})" if low is not None and high is not None else ""
        return "–" if value is None else number(value) + interval

    rows = [["best setting", *(text.inline(run.summary["best"]["setting"]) for run in runs)]]
    paired = compare_in_pairs(runs)
    rows += [paired.row] if paired.row else []
    for name in dict.fromkeys(name for metrics in found for name in metrics if not name.endswith(("_low", "_high"))):
        rows.append([name, *(cell(metrics, name) for metrics in found)])
    records, configs = zip(*(read_record(run.path) for run in runs), strict=True)
    differences = []
    for key in dict.fromkeys(key for config in configs for key in config):
        if len(set(cells := [text.inline(config[key]) if key in config else "–" for config in configs])) > 1:
            differences.append([key, *cells])
    headline = [f"{name}: {page.headline[0]}" for name, page in zip(names, pages, strict=True)]
    headline += paired.sentences
    if len({record["data"] for record in records}) > 1 and (not paired.row or "–" in paired.row):
        headline.append("These runs read different data, so their scores may not be comparable.")
    differing = TextTable(
        name="differences", title="Where the configs differ", header=["key", *names], rows=differences
    )
    page = Page(
        title=COMPARISON_TITLE,
        headline=headline,
        notes=[],
        ranking=TextTable(name="ranking", title="Each run's best setting", header=["", *names], rows=rows),
        exhibits=[*([differing] if differences else []), *_best_curves(runs, pages)],
        config="",
    )
    write_page(page, path)
    return page
