"""A tokenizer's chat template, cut into pieces that can be appended to a growing conversation."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from voicegraft.errors import UnusableSample, VoicegraftError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# Private-use characters that mark places in a rendered template.
_REPLY = "\ue000"
_SLOT = "\ue001"
SPEECH = "\ue002"


class ChatFormat:
    """Tokenizes one turn at a time as the template would within a whole chat. What users type stays text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template or (None if tokenizer.chat_template else PLAIN_TEMPLATE)
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        # Most spoken turns have the same text around them.
        self._remembered_pieces = lru_cache(maxsize=256)(self._pieces)

    @cached_property
    def end_id(self) -> int:
        """This control token follows an assistant's words."""
        return self.tokenizer.convert_tokens_to_ids(self._end_of_reply(self._after_reply("?")).group())

    def prompt_ids(self, user: str, system: str | None, opens: bool) -> list[int]:
        return self._pieces(user, system, opens, speech="")[0]

    def around_speech(self, user: str, system: str | None, opens: bool, clips_before: int = 0) -> list[list[int]]:
        """Returns the prompt's tokens before and after the user's speech, which precedes their text."""
        return self._remembered_pieces(user, system, opens, SPEECH, clips_before)

    def _pieces(
        self, user: str, system: str | None, opens: bool, speech: str, clips_before: int = 0
    ) -> list[list[int]]:
        texts = [system, user] if system and opens else [user]
        # A control token that a user typed must stay text, so such texts are tokenized apart from the template.
        guarded = [text for text in texts if self._control.search(text)]
        shown = [_SLOT if text in guarded else re.sub(f"[{_SLOT}{SPEECH}]", "", text) for text in texts]
        shown[-1] = speech + shown[-1]
        if opens:
            rendered = self.render(list(zip(["system", "user"][-len(texts) :], shown, strict=True)))
        else:
            rendered = self._after_reply(shown[0], clips_before)
            rendered = rendered[self._end_of_reply(rendered).end() :]
        pieces: list[list[int]] = [[]]
        for part in re.split(f"([{_SLOT}{SPEECH}])", rendered):
            if part == SPEECH:
                pieces.append([])
            elif part == _SLOT:
                pieces[-1] += self.plain_ids(guarded.pop(0))
            else:
                pieces[-1] += self.tokenizer.encode(part, add_special_tokens=False)
        return pieces

    def plain_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) if text else []

    def text(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=True).strip()

    def render(self, turns: Sequence[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": self._content(content)} for role, content in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise UnusableSample(f"the chat template refuses it ({error})") from error

    def _content(self, text: str) -> Any:
        return text

    def _after_reply(self, next_user: str, clips_before: int = 0) -> str:
        return self.render(
            [("user", SPEECH * clips_before + "?"), ("assistant", _REPLY), ("user", next_user)]
        ).partition(_REPLY)[2]

    def _end_of_reply(self, after_reply: str) -> re.Match[str]:
        if found := self._control.search(after_reply):
            return found
        raise VoicegraftError("The chat template ends replies with no special token. Give a chat_template that does.")


class AudioChatFormat(ChatFormat):
    """This is for templates that frame each clip themselves, around a placeholder token."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: str | None, audio_token: str, takes_lists: bool
    ) -> None:
        super().__init__(tokenizer, template)
        self.audio_token = audio_token
        self._takes_lists = takes_lists

    def _content(self, text: str) -> Any:
        if not (self._takes_lists and SPEECH in text):
            return text
        words = text.replace(SPEECH, "")
        return [{"type": "audio"}] * text.count(SPEECH) + ([{"type": "text", "text": words}] if words else [])

    def render(self, turns: Sequence[tuple[str, str]]) -> str:
        return super().render(turns).replace(self.audio_token, SPEECH)
