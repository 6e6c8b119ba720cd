from pathlib import Path

import click

from job_submit.cli.history_options import OUTPUT, export_options, worker_options, workers_for
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.files import check_writable, write_report
from job_submit.reports.output import print_json, print_table, say


@click.command()
@export_options()
@click.option("--choose", type=click.FloatRange(0, 1), metavar="SHARE", help="The max_killed to give lines for.")
@click.option(
    "--compare", "proposed", type=click.Path(path_type=Path), help="Instead, compare this policy with the current one."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@click.option("--html", type=OUTPUT, help="Write the plot of savings against harm.")
@worker_options
@pass_invocation
def command(
    invocation: Invocation,
    files: tuple[Path, ...],
    columns: str | None,
    choose: float | None,
    proposed: Path | None,
    as_json: bool,
    html: Path | None,
    worker_count: int | None,
    on_slurm: bool,
) -> None:
    """Replay exports, or else the store, over a range of budgets, with hard caps and with lending."""
    import msgspec

    from job_submit.cli.history import load_one_history
    from job_submit.config.loading import load_config
    from job_submit.replay import tuning
    from job_submit.replay.playback import replay
    from job_submit.reports.tables import budget_table, score_tables
    from job_submit.reports.text import print_tables

    if proposed and (html or choose is not None):
        raise click.UsageError("--compare cannot be used with --html or --choose.")
    if html:
        check_writable(html)
    config = invocation.config
    configs = [config, load_config(proposed)] if proposed else tuning.budget_range(config, choose)
    history = load_one_history(invocation, files, columns)
    results = replay(history.runs, configs, workers_for(worker_count, on_slurm, len(history.runs)))

    if proposed:
        comparison = tuning.compare(results[0], results[1], config.settings, history.logged_cpus)
        if as_json:
            return print_json(msgspec.to_builtins(comparison))
        print_tables(score_tables(comparison))
        say()
        if comparison.memory and not any(score.capped for score in comparison.memory.values()):
            say("Neither policy lowers any job's memory. Compare with memory.lend or assume_rerunnable set to true.")
        say(f"Users whose jobs would get other limits: {len(comparison.affected):,}")
        rows = (list(user.values()) for user in comparison.affected)
        return print_table(("user", "jobs", "killed now", "killed as proposed"), rows, "  ")

    points = tuning.budget_points(configs, results)
    chosen = next(
        point
        for point in points
        if point.max_killed == (config.settings.memory.max_killed if choose is None else choose)
    )
    if html:
        from job_submit.reports.pages import tuning_page

        write_report(html, tuning_page(history.cluster, points, chosen).encode())
    if as_json:
        for point in points:
            print_json(msgspec.to_builtins(point) | {"chosen": point is chosen})
        return
    table = budget_table(points)
    print_table(
        table.header,
        ((*row[:-1], row[-1] + "  <" * (at is chosen)) for row, at in zip(table.rows, points, strict=True)),
    )
    for line in ("", table.note, "", "For the marked row, which --choose moves:", "", *chosen.lines):
        say(line)
