"""The `tta-bench` command."""

import importlib
from typing import Any

import click

from tta_bench.core.errors import InputError, WorkerError, create_unknown_name_error
from tta_bench.core.text import make_printable

COMMANDS = ("run", "report", "table", "train", "predict", "score", "tune", "check", "explain", "list")


class InvalidInputExit(click.ClickException):
    """Prints the message of an `InputError` and exits with status 2."""

    exit_code = 2


class LazyCommandGroup(click.Group):
    """Loads each subcommand from `command` in the module with its name, and turns errors into messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the subcommands' names in display order."""
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import a subcommand. An unknown name raises `InputError`, or returns None during shell completion."""
        if cmd_name in COMMANDS:
            command: click.Command = importlib.import_module(f"tta_bench.cli.{cmd_name}").command
            return command
        if ctx.resilient_parsing:
            return None
        raise create_unknown_name_error("command", cmd_name, COMMANDS)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and convert expected exceptions to a message and an exit status."""
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise InvalidInputExit(str(error)) from error
        except WorkerError as error:
            raise click.ClickException(error.details or str(error)) from error
        except BrokenPipeError:  # click exits quietly on it
            raise
        except OSError as error:
            raise click.ClickException(_format_os_error(error)) from error


def _format_os_error(error: OSError) -> str:
    path = error.filename2 or error.filename  # a rename's target is the path that the user knows
    cause = error.strerror or str(error) or type(error).__name__
    message = f"{path}: {cause}" if path else cause
    return make_printable(f"{message.rstrip('.')}. Fix the cause and run the same command again.")


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tta-bench")
def main() -> None:
    """Compare test-time adaptation methods on segmentation."""
