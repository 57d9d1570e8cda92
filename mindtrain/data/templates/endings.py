"""Finding the tokens that end an answer under a chat template. A base model's EOS is often not one of them."""

import re
from typing import NamedTuple

from mindtrain.data.conversations.conversation import Turn
from mindtrain.data.templates.chat_program import ANSWER, HERE, QUESTION, THERE, ChatProgram, calling, result
from mindtrain.data.templates.special_tokens import any_of, special_tokens

ENDS_EACH_ANSWER = (
    "{% set ended = namespace(turns=[]) %}{% for turn in messages %}{% set ended.turns = ended.turns + "
    "[dict(turn, content=turn.content ~ eos_token) if turn.role == 'assistant' else turn] %}{% endfor %}"
    "{% set messages = ended.turns %}\n"
)
"""When it is put before a template that ends no answer, this Jinja appends the EOS token to each."""


class Endings(NamedTuple):
    stops: list[str]
    """Generation ends at these. There are none if the template ends no answer."""
    pattern: re.Pattern[str]
    """The first match after an answer's text is its end."""
    next_speakers: tuple[str, str] | None = None
    """GLM's templates end an answer only by opening the user's turn, or the tool's. These are those two tokens."""


def endings_of(program: ChatProgram) -> Endings:
    specials = any_of(special_tokens(program.tokenizer))
    added = any_of(program.tokenizer.get_added_vocab())

    def between(*turns: Turn) -> str:
        return (program.probe([QUESTION, *turns]) or "").partition(THERE)[0]

    def first_token(text: str) -> list[str]:
        return specials.findall(text)[:1] or added.findall(text)[:1]

    last = first_token(between(Turn("assistant", HERE)))
    earlier = first_token(between(Turn("assistant", HERE), Turn("user", THERE), ANSWER))
    if not last:
        of_call = specials.findall(between(calling(HERE), result(THERE)))[-1:] or earlier
        stops = list(dict.fromkeys(earlier + of_call)) if earlier else []
        return Endings(stops, any_of(stops), (earlier[0], of_call[0]) if earlier else None)
    after_call = specials.findall(between(calling(HERE)))
    of_call = [] if {*last, *earlier} & set(after_call) else after_call[-1:]
    # A token that also separates an answer's reasoning from its text must not stop generation.
    inside = between(Turn("assistant", THERE, reasoning=HERE))
    stops = [*last, *of_call, *(token for token in earlier if token not in last and token not in inside)]
    return Endings(stops, any_of([*stops, *earlier]))
