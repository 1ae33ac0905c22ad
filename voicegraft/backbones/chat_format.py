"""A tokenizer's chat template, cut into pieces that can be appended to a growing conversation."""

import json
import re
from collections.abc import Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

from jinja2 import TemplateError

from voicegraft.errors import UnusableSample, VoicegraftError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# Some templates tell the model today's date. With a fixed one, a run continues exactly on any day.
TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
NO_REASONING = {"enable_thinking": False, "thinking": False}  # the names that templates give this switch
_OPEN_REASONING = re.compile(r"<think>\s*\Z")

# Private-use characters that mark places in a rendered template.
_REPLY = "\ue000"
_USER = "\ue001"
SPEECH = "\ue002"
_SYSTEM = "\ue003"
_NEXT_REPLY = "\ue004"
_MARKS = re.compile("[\ue000-\ue004]")


class ChatFormat:
    """Tokenizes one turn at a time as the template would within a whole chat. What users type stays text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template or (None if tokenizer.chat_template else PLAIN_TEMPLATE)
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._is_past = False
        self._stops_reasoning = True
        # Most spoken turns have the same text around them.
        self._remembered_pieces = lru_cache(maxsize=256)(self._pieces)

    @cached_property
    def in_history(self) -> Self:
        """This format gives a prompt as the template has it once a later turn has come."""
        twin = self._twin()
        twin._is_past = True
        return twin

    @cached_property
    def for_fine_tuning(self) -> Self:
        """This format leaves the switch for reasoning alone, since the model will learn to answer at once."""
        twin = self._twin()
        twin._stops_reasoning = False
        return twin

    def _twin(self) -> Self:
        twin = copy(self)
        twin._remembered_pieces = lru_cache(maxsize=256)(twin._pieces)
        return twin

    @cached_property
    def rewrites_history(self) -> bool:
        """Whether a prompt changes once a later turn has come, as with Qwen3 and Mistral-Nemo."""
        return self.in_history._rendered_turn("?", "!", opens=True) != self._rendered_turn("?", "!", opens=True)

    @cached_property
    def end_id(self) -> int:
        """This control token follows an assistant's words."""
        after_reply = self.render([("user", "?"), ("assistant", _REPLY), ("user", "?")]).partition(_REPLY)[2]
        return self.tokenizer.convert_tokens_to_ids(self._end_of_reply(after_reply).group())

    def prompt_ids(self, user: str, system: str | None, opens: bool) -> list[int]:
        return self._pieces(user, system, opens, speech="")[0]

    def around_speech(self, user: str, system: str | None, opens: bool, clips_before: int = 0) -> list[list[int]]:
        """Returns the prompt's tokens before and after the user's speech, which precedes their text."""
        return self._remembered_pieces(user, system, opens, SPEECH, clips_before)

    def _pieces(
        self, user: str, system: str | None, opens: bool, speech: str, clips_before: int = 0
    ) -> list[list[int]]:
        texts = {_USER: user, _SYSTEM: system or ""}
        # A control token that a user typed must stay text, so such texts are tokenized apart from the template.
        shown = {mark: mark if self._control.search(text) else _MARKS.sub("", text) for mark, text in texts.items()}
        rendered = self._rendered_turn(speech + shown[_USER], shown[_SYSTEM], opens, clips_before)
        pieces: list[list[int]] = [[]]
        for part in re.split(f"([{_USER}{_SYSTEM}{SPEECH}])", rendered):
            if part == SPEECH:
                pieces.append([])
            elif part in texts:
                pieces[-1] += self.plain_ids(texts[part])
            else:
                pieces[-1] += self.tokenizer.encode(part, add_special_tokens=False)
        return pieces

    def _rendered_turn(self, user: str, system: str, opens: bool, clips_before: int = 0) -> str:
        """Returns what lies between the end of the reply before, if there is one, and the start of this turn's."""
        instruction = [("system", system)] if system else []
        earlier = [] if opens else [("user", SPEECH * clips_before + "?"), ("assistant", _REPLY)]
        later = [("assistant", _NEXT_REPLY), ("user", "?")] if self._is_past else []
        rendered = self.render([*instruction, *earlier, ("user", user), *later]).partition(_NEXT_REPLY)[0]
        if opens:
            return rendered
        after_reply = rendered.partition(_REPLY)[2]
        return after_reply[self._end_of_reply(after_reply).end() :]

    def plain_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) if text else []

    def text(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=True).strip()

    def render(self, turns: Sequence[tuple[str, str]]) -> str:
        """Returns a chat's text, up to where the model's next reply begins with no reasoning before it."""
        if turns[0][0] == "system" and not self._takes_system_turn:
            (_, system), (role, first), *others = turns
            turns = [(role, f"{system}\n\n{first}"), *others]
        try:
            rendered = self._applied(turns)
        except TemplateError as error:
            raise UnusableSample(f"the chat template refuses it ({error})") from error
        is_reasoning = self._stops_reasoning and _OPEN_REASONING.search(rendered)  # in a template with no switch
        return rendered + "\n</think>\n\n" if is_reasoning else rendered

    @cached_property
    def _takes_system_turn(self) -> bool:
        try:
            return _SYSTEM in self._applied([("system", _SYSTEM), ("user", "?")])
        except TemplateError:
            return False

    @cached_property
    def _dateless_template(self) -> str:
        source = self.tokenizer.get_chat_template(self.template)
        return _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call["format"])), source)

    def _applied(self, turns: Sequence[tuple[str, str]]) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": self._content(content)} for role, content in turns],
            chat_template=self._dateless_template,
            add_generation_prompt=True,
            tokenize=False,
            **(NO_REASONING if self._stops_reasoning else {}),
        )

    def _content(self, text: str) -> Any:
        return text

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
