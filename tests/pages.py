"""Reading the README and the pages under docs/."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


def split_commands(script):
    """Return the words of each command of a shell script, with the variables that it sets filled in."""
    commands, variables = [], {}
    script = re.sub(r"<<'?(\w+)'?\n.*?\n\1\n", "\n", script, flags=re.DOTALL)
    for line in script.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], name[0]), line)
        commands.append([])
        for word in shlex.split(line, comments=True):
            if not commands[-1] and (assignment := re.fullmatch(r"([A-Z_]+)=(.*)", word)):
                variables[assignment[1]] = assignment[2]
            elif word in ("|", "&&", "<", ">"):
                commands.append([])
            else:
                commands[-1].append(word)
    return [words for words in commands if words]
