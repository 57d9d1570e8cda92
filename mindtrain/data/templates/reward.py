"""MindRLHF's prompt for a question and its answer, which has no BOS or EOS.

Earlier rounds are written in the same way.
"""

from collections.abc import Iterator

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.templates.base import Piece, Template, in_jinja

# Existing reward models were trained on this very text, so it must not change.
_OPENING = "根据以下问题，写一个合适的回答。"
_FORMS = {"system": "\n\n{}", "user": "\n\n### 问题：\n{}", "assistant": "\n\n### 回答：\n{}"}
_IN_JINJA = (
    f"{_OPENING}{{% for message in messages %}}"
    + "".join(
        f'{{% {"elif" if number else "if"} message.role == "{role}" %}}'
        f"{{{{ {in_jinja(form, '(message.content | trim)')} }}}}"
        for number, (role, form) in enumerate(_FORMS.items())
    )
    + '{% else %}{{ raise_exception("Only text from the system, the user and the assistant was trained on.") }}'
    + "{% endif %}{% endfor %}"
)


class RewardTemplate(Template):
    name = "reward"

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        yield Piece(_OPENING + "".join(_FORMS[turn.role].format(turn.text.strip()) for turn in conversation.turns))

    def remember(self) -> None:
        super().remember()
        self.tokenizer.chat_template = _IN_JINJA
