"""The manual agrees with the code. test_guides.py runs its examples."""

import re
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.metadata import distribution, version

import pytest

from support import DOCS

ROOT = DOCS.parent
PAGES = sorted([*DOCS.rglob("*.md"), *ROOT.glob("*.md"), ROOT / "examples/javascript/README.md"])
SCRIPTS = distribution("fcil").entry_points.select(group="console_scripts")


def parser_of(name):
    return import_module(SCRIPTS[name].module).make_parser()


def test_the_generated_pages_are_up_to_date():
    done = subprocess.run([sys.executable, DOCS / "generator", "--check"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_reference_says_what_every_argument_means():
    rows = re.findall(r"^\| `.*", (DOCS / "reference/commands.md").read_text("utf-8"), re.M)
    assert len(rows) > 300
    assert [row for row in rows if re.search(r"[|:] (\(default.*)? \|$", row)] == []


def test_every_command_in_an_example_that_is_not_run_has_real_options():
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    lines = "".join(re.findall(r"^```bash\n(.*?)^```", text, re.M | re.S)).splitlines()
    commands = [shlex.split(line.removesuffix("&"), comments=True) for line in lines]
    ours = [words for words in commands if words and words[0] in SCRIPTS.names]
    assert len(ours) > 30
    for name, *arguments in ours:
        parser_of(name).parse_args(arguments)


def test_every_page_that_a_link_or_a_message_names_exists():
    named = {
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    }
    for source in [*ROOT.glob("*/fcil_*/**/*.py"), *ROOT.glob("benchmarks/*.py")]:
        named |= {ROOT / path for path in re.findall(r"docs/\S+\.md", source.read_text("utf-8"))}
    assert len(named) > 50
    assert [path for path in named if not path.exists()] == []


@pytest.mark.parametrize("command", [*sorted(SCRIPTS.names), "aggregator class rename"])
def test_every_command_has_the_version_that_the_changelog_begins_with(command, capsys):
    name, *words = command.split()
    with pytest.raises(SystemExit) as stopped:
        parser_of(name).parse_args([*words, "--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, f"fcil {version('fcil')}\n")
    assert (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines()[2] == f"## {version('fcil')}"
