"""A benchmark's report as tables."""

from collections import defaultdict
from typing import TYPE_CHECKING

from ctx2lora.bench import NO_GRAPH, OURS
from ctx2lora.cli.console import as_text, console, print_json, print_table

if TYPE_CHECKING:
    from ctx2lora.bench.harness.report import Report, Result
    from ctx2lora.bench.harness.targets import Target

LISTED_OPS = 12


def show(report: "Report", as_json: bool, is_a_list: bool = False) -> None:
    if as_json:
        print_json(report.as_list() if is_a_list else report.as_dict())
        return
    out, machine = console(), report.machine
    out.print(as_text(f"{report.title}; {report.path}"), style="bold")
    out.print(
        f"{machine.device}; back end {machine.backend}; measured "
        f"{machine.gigabytes_per_second:,.0f} GB/s and {machine.gigaflops_per_second:,.0f} GFLOP/s"
    )
    if report.results:
        _print_results(report)
        _print_failures(report)
    for result in (each for each in report.results if each.breakdown):
        _print_breakdown(result)
    if report.targets:
        print_table(["target", "measured", "spread", "goal", ""], map(_target_row, report.targets))


def _print_results(report: "Report") -> None:
    peers = [peer for peer in report.peers if peer != OURS]

    def cell(result: "Result", peer: str) -> str:
        if (timing := result.timings.get(peer)) is None:
            return "failed" * (peer in result.failures)
        detail = timing.variant
        if peer in report.user_peers:
            detail = f"{timing.milliseconds:,.4g} ms{NO_GRAPH * detail.endswith(NO_GRAPH)}"
        return f"{timing.times_ours:.2f}x ({detail})"

    rows = (
        [
            result.workload,
            f"{result.timings[OURS].milliseconds:,.4g}",
            _percent(result.timings[OURS].spread),
            _percent(report.share_of_roofline(result)),
            *(cell(result, peer) for peer in peers),
        ]
        for result in report.results
    )
    print_table(["workload", f"{OURS} ms", "spread", "of roofline", *peers], rows)
    console().print("Peers: their time over ours, at their fastest variant.", style="dim")


def _print_failures(report: "Report") -> None:
    workloads = defaultdict(list)
    for result in report.results:
        for failure in result.failures.items():
            workloads[failure].append(result.workload)
    for (peer, cause), (first, *others) in workloads.items():
        where = f"{first} and {len(others)} more" if others else first
        console().print(as_text(f"{peer} on {where}: {cause}"), soft_wrap=True)


def _print_breakdown(result: "Result") -> None:
    times, total = list(result.breakdown.items()), sum(result.breakdown.values())
    if rest := times[LISTED_OPS:]:
        times[LISTED_OPS:] = [(f"{len(rest)} others", sum(each for _, each in rest))]
    rows = ([op, f"{each:,.3f}", _percent(each / total)] for op, each in times)
    print_table([f"{result.workload}, under the profiler", "ms", "share"], rows)


def _target_row(target: "Target") -> list[str]:
    bound = "at most" if target.is_upper_limit else "at least"
    return [
        target.name,
        f"{target.measured:.5g}",
        _percent(target.spread),
        "" if target.goal is None else f"{bound} {target.goal:.5g}",
        {True: "met", False: "MISSED", None: ""}[target.met],
    ]


def _percent(part: float | None) -> str:
    return "" if part is None else f"{part:.0%}"
