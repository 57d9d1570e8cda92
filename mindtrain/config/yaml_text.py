"""A safe YAML loader that reads numbers as people expect, and enforces the limits on nesting and aliases.

PyYAML follows YAML 1.1, in which `1e-6` and `None` are text, `010` is 8 and `1:30` is 90. Here `1e-6` is a number,
`None` is null, and the other two are text.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from mindtrain.limits import RECIPE_BYTES, RECIPE_DEPTH, RECIPE_VALUES

PATH_ENDINGS = ("_dir", "_path", "_file", "_files", "load_checkpoint", "prefix")
"""The value of a key with one of these endings is a name, even if it looks like a number."""
_TAG = "tag:yaml.org,2002:"
_ONLY_A_NUMBER_IN_YAML = re.compile(r"[-+]?(0[\d_]+|[\d_]+:.*)")
_EXPANDED_CHARACTERS = 16 * RECIPE_BYTES
_TAB_OR_COMMENT_TO_END = re.compile(r"[ \t]*(#|\n|\r|\0)")


def _refusal(problem: str, mark: yaml.Mark | None) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0
        self._sizes: dict[int, tuple[int, int, int]] = {}

    def scan_to_next_token(self) -> None:
        """Allow a tab anywhere but in indentation, which is the only place where its meaning is unclear."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip() and not self.flow_level
            if indents and not _TAB_OR_COMMENT_TO_END.match(self.buffer, self.pointer):
                raise _refusal("it is indented with a tab. Use spaces", self.get_mark())
            self.forward()
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits while parsing. An alias counts at its expanded size, before anything has expanded it."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        if self._depth >= RECIPE_DEPTH:
            raise _refusal(f"it is nested more than {RECIPE_DEPTH} deep", mark)
        values, characters = self._values, self._characters
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            height = 1 + max((self._sizes[id(child)][2] for child in _children(node)), default=0)
            self._sizes[id(node)] = (self._values - values, self._characters - characters, height)
        elif id(node) not in self._sizes:
            raise _refusal("an alias contains itself", mark)
        else:
            self._values += self._sizes[id(node)][0]
            self._characters += self._sizes[id(node)][1]
        if self._depth + self._sizes[id(node)][2] > RECIPE_DEPTH:
            raise _refusal(f"it is nested more than {RECIPE_DEPTH} deep", mark)
        if self._values > RECIPE_VALUES or self._characters > _EXPANDED_CHARACTERS:
            limit = (
                f"{RECIPE_VALUES:,} values" if self._values > RECIPE_VALUES else f"{_EXPANDED_CHARACTERS:,} characters"
            )
            raise _refusal(f"{'its aliases expand to' if is_alias else 'it has'} more than {limit}", mark)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _check_keys(node, self.construct_object)
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_number = tag in (f"{_TAG}int", f"{_TAG}float")
        is_text = tag in (f"{_TAG}timestamp", f"{_TAG}value") or (is_number and _ONLY_A_NUMBER_IN_YAML.fullmatch(value))
        return f"{_TAG}str" if is_text else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _refusal(
                f"'{str(node.value)[:40]}' is not a valid {node.tag.removeprefix(_TAG)}", node.start_mark
            ) from None


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("^None$"), ["N"])


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _check_keys(mapping: yaml.MappingNode, read: Callable[[yaml.Node], Any]) -> None:
    """A key may be repeated only with the same single value, which leaves no doubt about what is meant."""
    lines: dict[str, int] = {}
    values: dict[str, yaml.Node] = {}
    for place, (key, value) in enumerate(mapping.value):
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        first = values.setdefault(key.value, value)
        are_alike = isinstance(first, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode) and first.tag == value.tag
        if key.value in lines and not (are_alike and read(first) == read(value)):
            raise _refusal(f"the key '{key.value}' is repeated from line {lines[key.value]}", key.start_mark)
        if odd := re.search("[\u00a0\u3000\u200b\ufeff]", key.value):
            raise _refusal(f"the key has the invisible character U+{ord(odd[0]):04X}. Use plain spaces", key.start_mark)
        lines[key.value] = key.start_mark.line + 1
        if key.value.endswith(PATH_ENDINGS) and value.tag in (f"{_TAG}int", f"{_TAG}float"):
            mapping.value[place] = (key, yaml.ScalarNode(f"{_TAG}str", value.value, value.start_mark))


def parse_with_nodes(text: str) -> tuple[Any, yaml.Node | None]:
    """Return the parsed values, and PyYAML's tree of nodes, which records the line of each."""
    loader, nodes = _Loader(text), []
    while loader.check_node():
        # A closing `---` starts an empty document, which is ignored.
        if (node := loader.get_node()) and node.tag != f"{_TAG}null":
            nodes.append(node)
        if len(nodes) > 1:
            raise _refusal("a second YAML document starts here. Remove the `---` above it", nodes[1].start_mark)
    return (loader.construct_document(nodes[0]), nodes[0]) if nodes else (None, None)


def parse_yaml(text: str) -> Any:
    return parse_with_nodes(text)[0]
