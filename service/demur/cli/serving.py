"""The options of `demur serve`, generated from the service's settings."""

from argparse import ArgumentParser

from demur.server.settings import Settings, environment_values, option_name, variable_name


def add_serving_options(command: ArgumentParser) -> None:
    """Add an option for each setting. Its value stays text, for `Settings` to check."""
    for name, field in Settings.model_fields.items():
        default = "none" if field.default in (None, "", ()) else field.default
        summary = f"{field.description} ({variable_name(name)}; default: {default})"
        if name == "path":
            command.add_argument(name, nargs="?", metavar="PATH", help=summary)
        elif name == "api_keys":
            # It has no option, because other users can read a process's arguments.
            command.epilog = f"The variable {variable_name(name)} lists {field.description}."
        elif name == "cors_origin":
            command.add_argument(option_name(name), action="append", help=summary)
        else:
            command.add_argument(option_name(name), help=summary)
    # The log is set up first, so that a mistake in another setting is reported in its format.
    command.set_defaults(log_format=environment_values().get("log_format"))
