"""A conversation with a model: its history, the wording of each prompt, and the answers as they grow."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.templates.base import taught_with
from mindtrain.data.templates.chat import ChatTemplate
from mindtrain.data.templates.plain import PlainTemplate
from mindtrain.data.templates.special_tokens import any_of, special_tokens
from mindtrain.errors import InputError
from mindtrain.generation.decoding import Answer, Decoder
from mindtrain.generation.pictures import Pictures
from mindtrain.generation.request import end_tokens_of, tokenizer_and_template, vocab_size_of
from mindtrain.generation.streaming import GrowingText, opening_of
from mindtrain.generation.templating import PromptEncoder
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

INTERRUPTED = "interrupted"


class Reply(NamedTuple):
    answer: str
    token_ids: list[int]
    finish_reason: str


class Chat:
    """The constructor touches no device, so that whatever is wrong with the wording is refused before compiling.

    With a `system` of None, the system prompt is the one that the model was taught with, if that is recorded.
    """

    def __init__(self, job: Job, system: str | None = None) -> None:
        self.job, self.context = job, job.rows.seq_length
        self.tokenizer, template = tokenizer_and_template(job)
        self.pictures = Pictures(job) if job.rows.images else None
        if self.pictures:
            self.pictures.use(self.tokenizer)
        taught = taught_with(self.tokenizer)
        is_unsaid = job.recipe.predict_template == "auto" and template == PlainTemplate.name != taught.get("template")
        is_chat = self.pictures or (is_unsaid and self.tokenizer.chat_template)
        self.template = ChatTemplate.name if is_chat else template
        if is_unsaid and job.saved_tokenizer and not self.pictures:
            logger.warning("The checkpoint does not say which template it was taught. --predict_template names one.")
        self.has_history = self.template != PlainTemplate.name
        if system and not self.has_history:
            raise InputError(
                "--system: the model is given each turn as plain text, which has no place for one. "
                "Leave it out, or choose a template with --predict_template."
            )
        system = taught.get("system") if system is None and self.has_history else system
        self.history: list[Turn] = []
        self._answered = 0
        self._markup = any_of(special_tokens(self.tokenizer))
        self._encoder = PromptEncoder(
            self.tokenizer, self.template, job.recipe.conversations, self.context, self.pictures, system or ""
        )
        try:
            self._prompt([], "?")
        except InputError as error:
            key = "--system" if system else "seq_length"
            raise InputError(
                *(f"{key}: not even a short turn can be asked. {each}" for each in error.problems)
            ) from None
        self.end_tokens = end_tokens_of(job, self.tokenizer, self._encoder.end_tokens)

    def reply(
        self,
        decoder: Decoder,
        question: str,
        show: Callable[[str], object] = lambda _: None,
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> Reply:
        """Answer, and pass each new piece of text to `show`. An InputError leaves the conversation as it was."""
        self.history, prompt = self._fitted(question)
        answer = Answer(self._answered, prompt)
        self._answered += 1
        text = GrowingText(answer, self.tokenizer, opening_of(self.template))
        images = self.pictures.columns(self.job, [prompt], [[]]) if self.pictures else None
        for _ in decoder.extend([answer], self.end_tokens, images, reuses_cache=True):
            if answer.finish_reason is None and is_interrupted():
                answer.finish_reason = INTERRUPTED
            show(text.more())
        if self.has_history:
            # A model may spell a special token out, and the next prompt must not read those letters as the token.
            self.history += [Turn("user", question), Turn("assistant", self._markup.sub("", text.shown))]
        return Reply(text.shown, answer.tokens, str(answer.finish_reason))

    def _fitted(self, question: str) -> tuple[list[Turn], list[int]]:
        """Return as much of the history as leaves room for an answer, and the prompt that it makes."""
        alone = self._prompt([], question)
        room = min(self.job.choice.config.max_new_tokens or self.context, self.context // 2)
        kept, prompt, reason = [], alone, ""
        for first in range(0, len(self.history), 2):
            try:
                ids = self._ids(self.history[first:], question)
            except (BadRecord, Dropped) as problem:
                reason = f"as the history cannot be worded: {problem}"
                continue
            if len(ids) + room <= self.context:
                kept, prompt = self.history[first:], ids
                break
            reason = f"to leave room for an answer in {self.context:,} tokens. --seq_length sets that"
        if dropped := (len(self.history) - len(kept)) // 2:
            logger.warning(f"The oldest {dropped} question(s) and answer(s) are forgotten, {reason}.")
        return kept, prompt

    def _prompt(self, history: list[Turn], question: str) -> list[int]:
        try:
            ids = self._ids(history, question)
        except (BadRecord, Dropped) as problem:
            raise InputError(f"The turn is refused: {problem}.") from None
        if len(ids) >= self.context:
            raise InputError(
                f"The turn is too long: it leaves no room for an answer in {self.context:,} tokens. "
                "Shorten it, or raise --seq_length."
            )
        return ids

    def _ids(self, history: list[Turn], question: str) -> list[int]:
        # Alpaca's template words the last turn as an instruction, unless the checkpoint says otherwise.
        asked = Turn("user", question, context="")
        ids = self._encoder.to_answer(Conversation([*history, asked]))
        vocab_size = vocab_size_of(self.job)
        if not ids:
            raise BadRecord("it has no tokens")
        if max(ids) >= vocab_size:
            raise BadRecord(f"it holds the token {max(ids)}, outside the model's vocab_size of {vocab_size}")
        return ids
