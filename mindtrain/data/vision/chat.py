"""Llama 3's chat format, with images."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.conversations.conversation import IMAGE, Conversation
from mindtrain.data.templates.base import Piece, Template
from mindtrain.data.tokenizers.llama3 import BEGIN, END_OF_TURN, HEADER_CLOSES, HEADER_OPENS
from mindtrain.errors import InputError

_TEMPLATE = (
    f"{BEGIN}{{% for turn in messages %}}{HEADER_OPENS}{{{{ turn.role }}}}{HEADER_CLOSES}{{{{ '\\n\\n' }}}}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    f"{{{{ '{IMAGE}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}{END_OF_TURN}{{% endfor %}}"
    f"{{% if add_generation_prompt %}}{HEADER_OPENS}assistant{HEADER_CLOSES}{{{{ '\\n\\n' }}}}{{% endif %}}"
)


class VisionTemplate(Template):
    name = "Llama 3 vision"
    own_tokens = (IMAGE,)

    def __init__(self, tokenizer: Any, key: str) -> None:
        super().__init__(tokenizer, key)
        ids = tokenizer.get_vocab()
        if absent := [token for token in (BEGIN, HEADER_OPENS, HEADER_CLOSES, END_OF_TURN, IMAGE) if token not in ids]:
            raise InputError(f"{key}: this is not Llama 3.2 Vision's tokenizer: it lacks {', '.join(absent)}.")
        self.begin, self.image, self.end_tokens = ids[BEGIN], ids[IMAGE], [ids[END_OF_TURN]]

    def pieces(self, conversation: Conversation, prompts: bool) -> Iterator[Piece]:
        """Yield the pieces. All of an answer is supervised, apart from its header and its image tokens."""
        yield Piece(self.begin)
        for turn in conversation.turns:
            yield Piece(f"{HEADER_OPENS}{turn.role}{HEADER_CLOSES}")
            for number, text in enumerate(f"\n\n{turn.content}{END_OF_TURN}".split(IMAGE)):
                yield from [Piece(self.image)] * bool(number) + [Piece(text, turn.is_taught)]
        if prompts:
            yield Piece(f"{HEADER_OPENS}assistant{HEADER_CLOSES}\n\n")


class ChatTokenizer:
    """A transformers tokenizer with its template, which is saved with `image_settings` as a whole processor."""

    def __init__(self, tokenizer: Any, image_settings: dict[str, Any], key: str) -> None:
        self.tokenizer, self.image_settings = tokenizer, image_settings
        self.template = template = VisionTemplate(tokenizer, key)
        self.bos_token_id, self.eos_token_id, self.image_token_id = (
            template.begin,
            template.end_tokens[0],
            template.image,
        )
        self.pad_token_id = tokenizer.pad_token_id
        tokenizer.chat_template = tokenizer.chat_template or _TEMPLATE

    def decode(self, ids: Any, **options: Any) -> str:
        return self.tokenizer.decode(ids, **options)

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        (Path(folder) / "preprocessor_config.json").write_text(json.dumps(self.image_settings, indent=2) + "\n")
