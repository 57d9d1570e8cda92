"""The docs' links lead somewhere, and their commands are still understood."""

import argparse
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from pages import PAGES, ROOT, blocks, spans, split_commands

from mindtrain.cli import main
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import load_recipe

# This takes the place of a recipe that the reader supplies, or that a command writes.
STAND_IN = "qwen3/finetune_8b"
# These stand for a value in running text, as in `--workers N`.
PLACEHOLDERS = {"N": "8", "NAME": STAND_IN, "RECIPE": STAND_IN}
TAKE_OVERRIDES = ("run", "check", "rehearse", "verify", "plan", "launch", "modelarts", "finetune", "chat")


def anchors(page):
    """GitHub drops a heading's punctuation, and numbers a heading that repeats."""
    tokens, found = blocks(page), []
    for opening, heading in zip(tokens, tokens[1:]):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{count}" if (count := found[:place].count(name)) else name for place, name in enumerate(found)}


def test_every_relative_link_and_anchor_resolves():
    known, broken = {page: anchors(page) for page in ROOT.glob("*.md")} | {page: anchors(page) for page in PAGES}, []
    links = [(page, span.attrs.get("href") or span.attrs.get("src")) for page in PAGES for span in spans(page)]
    relative = [(page, urlsplit(unquote(link))) for page, link in links if link and not urlsplit(link).scheme]
    for page, link in relative:
        target = (page.parent / link.path).resolve() if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in known.get(target, ())):
            broken.append(f"{page.name}: {link.geturl()}")
    assert relative and broken == []


def arguments_for_mindtrain(words):
    """Return what a command passes to mindtrain, also through msrun or one of the scripts; or None."""
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if word == "mindtrain" and rest and re.fullmatch("[a-z]+", rest[0]):
            return rest
        if word.startswith("run.py "):
            return arguments_for_mindtrain(word.split())
        if (command := {"run.py": "run", "modelarts.sh": "modelarts"}.get(Path(word).name)) and rest:
            return [command, *rest]
    return None


def documented_commands():
    """Yield each command once. One in running text may leave out arguments that it needs."""
    found = {}
    for page in PAGES:
        scripts = [(block.content, True) for block in blocks(page) if block.info in ("bash", "sh")]
        inline = [span.content for span in spans(page) if span.type == "code_inline"]
        scripts += [(text, False) for text in inline if text.startswith("mindtrain ")]
        for script, is_whole in scripts:
            for words in filter(None, map(arguments_for_mindtrain, split_commands(script))):
                found.setdefault((tuple(words), is_whole), f"{page.stem}-{words[0]}")
    return [pytest.param(*case, id=name) for case, name in found.items()]


class Parsed(BaseException):
    """This stops a command before it acts. It is no Exception, so the command cannot catch it."""


@pytest.mark.parametrize(("words", "is_whole"), documented_commands())
def test_a_command_parses_and_its_recipe_loads(words, is_whole, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *arguments):
        for action in parser._actions:
            action.required &= is_whole
        raise Parsed(*parse(parser, *arguments))

    words = [PLACEHOLDERS.get(word, word) for word in words if word != "..."]
    with monkeypatch.context() as patch, pytest.raises(Parsed) as stop:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
        main(words)
    options, rest = stop.value.args
    if words[0] not in TAKE_OVERRIDES:
        assert [word for word in rest if word.startswith("--") or words[0] != "prepare"] == []
        return

    # The launchers leave --config to a second parser, and some commands take their model from the words left over.
    second = argparse.ArgumentParser(allow_abbrev=False)
    second.add_argument("--config")
    options, rest = second.parse_known_args(rest, options)
    while words[0] in ("plan", "finetune", "chat") and rest and not rest[0].startswith("--"):
        rest.pop(0)
    assert options.config or not is_whole or words[0] in ("plan", "finetune", "chat")
    is_shipped = options.config and not options.config.endswith(".yaml")
    load_recipe(options.config if is_shipped else STAND_IN, parse_overrides(rest))
