"""The `slurmfit` command: finds the subcommand, and turns every error into one line."""

import gc
import io
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import cast

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation
from job_submit.reports.output import printable

# Each is the name of a module in commands/, which has a function `command`.
GROUPS = {
    "Every day, for admins": "doctor report log explain pause resume restore mode",
    "For users, who can also run explain and report on their own jobs": "predict",
    "Trying it and setting it up": "demo replay tune setup config uninstall",
    "Now and then": "jobs policy model forget compare energy hook node",
    "Run by systemd": "serve guard advise agent ingest train digest",
}
COMMANDS = " ".join(GROUPS.values()).split()


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in GROUPS.items():
            commands = {name.ljust(max(map(len, COMMANDS))): self.get_command(ctx, name) for name in names.split()}
            with formatter.section(title):
                formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in commands.items() if each])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"job_submit.cli.commands.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="[default: /etc/slurmfit/slurmfit.toml]"
)
@click.version_option(package_name="slurmfit")
@click.pass_context
def slurmfit(context: click.Context, config: Path | None) -> None:
    """Fit Slurm jobs' memory and time requests to what they will really use."""
    context.obj = Invocation(config)


def main() -> None:
    # The matrices are small, and idle threads of the BLAS library would spin on a controller's processors.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's own allocator keeps hundreds of MiB that it has freed, in each of a replay's processes.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports and ingest make many objects and few cycles, so collecting often only slows them.
    gc.set_threshold(200_000)
    # A job's name need not fit the locale.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        status = slurmfit(prog_name="slurmfit", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        status = _fail(
            f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'slurmfit'} --help`.", 2
        )
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except SlurmfitError as error:
        status = _fail(str(error))
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        status = _fail(f"{where}{error.strerror or error}. Check the path, its permissions and the free space.")
    # Otherwise leaving collects everything that was imported, which takes a tenth of a second.
    gc.freeze()
    sys.exit(status)


def _fail(message: str, status: int = 1) -> int:
    click.echo(f"slurmfit: {printable(message)}", err=True)
    return status
