"""Settings as a shell command."""

import shlex
from typing import Any

from tta_bench.config.declarations import Role
from tta_bench.config.settings import SETTING_SPECS, Settings
from tta_bench.core.sizes import ImageSize, format_size


def format_command_line(settings: Settings) -> str:
    """Format the `tta-bench run` command that stores the same numbers, without the other execution-only settings."""
    arguments = ["tta-bench", "run"]
    values: dict[str, Any] = {"methods": settings.methods} | settings.get_changed_values()
    for name, value in values.items():
        spec = SETTING_SPECS[name]
        # A cell stores boundary distances only under that metric.
        if spec.role is Role.EXECUTION and (name, value) != ("metric", "hd95"):
            continue
        if isinstance(value, bool):
            arguments.append(f"--{spec.option_name}" if value else f"--no-{spec.option_name}")
            continue
        if isinstance(value, dict):
            texts = [f"{owner}.{key}={item}" for owner, options in value.items() for key, item in options.items()]
        elif spec.is_list:
            texts = list(map(str, value)) if spec.is_repeatable else [",".join(map(str, value))]
        else:
            texts = [format_size(value) if spec.item_type is ImageSize else str(value)]
        for text in texts:
            arguments += [f"--{spec.option_name}", text]
    return shlex.join(arguments)
