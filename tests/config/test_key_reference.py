"""The key reference is generated from the source, and gives every key a meaning."""

import re
import runpy

import pytest
from helpers import ROOT

from mindtrain.config.schema import Section


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/make_key_reference.py"))


def test_the_generated_pages_are_current(script):
    stale = [path.name for path, text in script["pages"]().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "A key has changed. Run `python scripts/make_key_reference.py`, and commit the result."


def test_each_link_within_the_page_has_one_heading(script):
    page = (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    anchors = [script["anchor"](heading) for heading in re.findall(r"^#+ (.*)", page, re.MULTILINE)]
    assert {anchors.count(link) for link in re.findall(r"\]\(#(.*?)\)", page)} == {1}


class Sizes(Section):
    width: int = 1
    """The width.

    This note is for developers.
    """


class MoreSizes(Sizes):
    width: int = 2
    depth: int = 1


class Maker:
    """Makes things.

    Args:
        width: The
            width.
    """

    def __init__(self, width: int = 1) -> None: ...


class MoreMaker(Maker):
    def __init__(self, width: int = 2, depth: int = 1) -> None: ...


@pytest.mark.parametrize("cls", [MoreSizes, MoreMaker])
def test_a_key_inherits_its_meaning_and_one_with_none_is_refused(script, cls):
    keys = script["keys_of"](cls)
    inherited = next(keys)
    assert (inherited.name, inherited.meaning, inherited.default) == ("width", "The width.", "`2`")
    with pytest.raises(LookupError, match=f"'depth' of .*{cls.__name__} has no meaning"):
        next(keys)
