"""The docs stay true to the program."""

import re
from pathlib import Path

import pytest
from reference import reference

from quantkit.cli.program import program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_command_reference_is_current():
    assert (ROOT / "docs" / "commands.md").read_text("utf-8") == reference() + "\n", "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_flags(page):
    text = page.read_text("utf-8")
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (link or page.name)).read_text("utf-8"), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
    for name, rest in re.findall(r"quantkit ([a-z-]+) ([^`\n]*)", text.replace("\\\n", "")):
        if name in program.commands:
            known = {flag for each in program.commands[name].params for flag in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r"--[a-z-]+", rest)) <= known | {"--help"}
