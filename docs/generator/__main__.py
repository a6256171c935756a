"""Write the reference pages that come from the code: `python docs/generator [--check]`."""

import argparse
from pathlib import Path

import command_pages
import http_page
import python_pages

REFERENCE = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- Generated from the code by `python docs/generator`. Edit the code instead. -->"
PAGES = {
    "python.md": python_pages.sdk,
    "methods.md": python_pages.methods,
    "settings.md": python_pages.settings,
    "commands.md": command_pages.commands,
    "http.md": http_page.operations,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say which pages are outdated")
    only_check = parser.parse_args().check
    outdated = []
    for name, blocks in PAGES.items():
        text = "\n\n".join([NOTICE, *filter(None, blocks())]) + "\n"
        if not only_check:
            (REFERENCE / name).write_text(text, "utf-8")
        elif (REFERENCE / name).read_text("utf-8") != text:
            outdated.append(name)
    if outdated:
        raise SystemExit(f"Outdated: {', '.join(outdated)}. Run `python docs/generator`.")


main()
