"""The page of commands, from their argument parsers."""

import argparse
import shlex
from importlib import import_module
from importlib.metadata import distribution

from markdown_text import sentence, table

_ON_EVERY_COMMAND = {"--help", "--version"}


def commands():
    scripts = distribution("fcil").entry_points.select(group="console_scripts")
    yield "# Commands"
    yield "Every command also has `--help` and `--version`. Options in brackets may be left out."
    for script in sorted(scripts, key=lambda script: script.name):
        yield from _command(import_module(script.module).make_parser(), script.name, "")


def _command(parser, name, summary):
    # argparse has no public way to list a parser's arguments.
    actions = [item for item in parser._actions if not _ON_EVERY_COMMAND & {*item.option_strings}]
    groups = [item for item in actions if isinstance(item, argparse._SubParsersAction)]
    arguments = [item for item in actions if item not in groups and item.help != argparse.SUPPRESS]
    yield f"{'#' * (1 + len(shlex.split(name)))} `{name}`"
    yield sentence(parser.description or summary)
    yield table(["Argument", "Meaning"], ((_usage(item), _meaning(item)) for item in arguments))
    yield parser.epilog
    for group in groups:
        summaries = {choice.dest: choice.help for choice in group._choices_actions}
        for word, subparser in group.choices.items():
            yield from _command(subparser, f"{name} {word}", summaries.get(word, ""))


def _usage(action):
    values = action.metavar or action.dest.upper()
    value = " ".join(values) if isinstance(values, tuple) else values
    if action.nargs == 0:
        value = ""
    elif action.nargs in ("+", "*"):
        value += "..."
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    is_required = action.required if action.option_strings else action.nargs not in ("?", "*")
    return f"`{usage}`" if is_required else f"`[{usage}]`"


def _meaning(action):
    choices = " or ".join(f"`{choice}`" for choice in action.choices or ())
    return ": ".join(filter(None, [choices, (action.help or "") % vars(action)]))
