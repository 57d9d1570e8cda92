"""Building a template from its name in the recipe."""

from typing import Any, Literal

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.templates.alpaca import AlpacaTemplate
from mindtrain.data.templates.base import Template
from mindtrain.data.templates.chat import ChatTemplate
from mindtrain.data.templates.plain import PlainTemplate
from mindtrain.data.templates.reward import RewardTemplate

TemplateName = Literal["alpaca", "chat", "none", "reward"]
_OF_OUR_OWN = {template.name: template for template in (AlpacaTemplate, PlainTemplate, RewardTemplate)}
NAMES = (*_OF_OUR_OWN, ChatTemplate.name)


def template_named(name: str, tokenizer: Any, key: str, keys: ConversationKeys, ends_answers: bool = True) -> Template:
    """Build a template.

    With `ends_answers`, every answer must end with a stop token, so that the model learns to stop.
    """
    if name == ChatTemplate.name:
        return ChatTemplate(tokenizer, key, keys, ends_answers)
    return _OF_OUR_OWN[name](tokenizer, key)
