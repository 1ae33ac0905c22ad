"""The OpenAI-style API of `voicegraft serve`, called by the official client, on a tiny random DrVoice."""

import base64
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile

from tests.support import tone
from tests.support.serving import serving, wav
from voicegraft.cli import serve
from voicegraft.generation import Sampling
from voicegraft.methods.drvoice.decoding import DrVoiceConversation

EXPORT = Path(__file__).parent / "formats" / "v1" / "drvoice-export"
HELLO = [{"role": "user", "content": "Hello"}]
ALOUD = {"model": "any", "modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


@pytest.fixture(scope="module")
def server():
    """Its text is six letters that follow from the logits, and its speech lasts half a second."""
    begin, own_options = DrVoiceConversation.start_reply, serve.reply_options

    def lettered(conversation, user):
        letters = conversation._chat.plain_ids("abcdefghijklmnopqrstuvwxyz")
        steps = iter(range(6, -1, -1))
        end = conversation._chat.end_id
        conversation.choose_text = lambda logits: letters[int(logits[letters].argmax())] if next(steps) else end
        conversation._choose_speech = lambda logits: int(logits[:16].argmax())
        return begin(conversation, user)

    def short(*arguments):
        return replace(own_options(*arguments), max_seconds=0.48, speech_sampling=Sampling())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DrVoiceConversation, "start_reply", lettered)
        patch.setattr(serve, "reply_options", short)
        with serving(EXPORT, "--max_upload_mb=1", "--max_audio_seconds=5") as running:
            yield running


def spoken(samples):
    recording = {"data": base64.b64encode(wav(samples)).decode(), "format": "wav"}
    return {"role": "user", "content": [{"type": "input_audio", "input_audio": recording}]}


def whole(server, messages):
    audio = server.api.chat.completions.create(messages=messages, **ALOUD).choices[0].message.audio
    return audio.id, audio.transcript, base64.b64decode(audio.data)


def streamed(server, messages):
    chunks = server.api.chat.completions.create(messages=messages, stream=True, **ALOUD)
    parts = [chunk.choices[0].delta.model_dump().get("audio") for chunk in chunks]
    sound = [base64.b64decode(part["data"]) for part in parts if part.get("data")]
    assert len(sound) > 1 and parts[-1]["expires_at"]
    return parts[0]["id"], "".join(part.get("transcript") or "" for part in parts), b"".join(sound)


def three_turns(server, ask):
    messages, replies = [], []
    for pitch in (300, 500, 700):
        messages.append(spoken(tone(pitch=pitch).samples))
        audio_id, *reply = ask(server, messages)
        messages.append({"role": "assistant", "audio": {"id": audio_id}})
        replies.append(tuple(reply))
    return replies


def test_three_spoken_turns_are_the_same_streamed_and_whole_and_follow_from_the_turns_before(server):
    replies = three_turns(server, whole)
    assert replies == three_turns(server, streamed)
    assert all(len(text) == 6 and len(sound) == 2 * 0.48 * 24_000 for text, sound in replies)
    assert whole(server, [spoken(tone(pitch=700).samples)])[1:] != replies[2]


def test_a_history_that_is_read_again_gives_the_reply_of_the_kept_conversation(server, monkeypatch):
    recalled, recall = [], DrVoiceConversation.recall
    monkeypatch.setattr(DrVoiceConversation, "recall", lambda *given: recalled.append(1) or recall(*given))
    first = server.api.chat.completions.create(messages=HELLO, **ALOUD).choices[0].message
    messages = [*HELLO, first, {"role": "user", "content": "More"}]
    kept = whole(server, messages)
    assert not recalled
    again = whole(server, messages)
    assert recalled == [1] and again[1] == kept[1]


def test_text_alone_with_its_usage_and_its_limit(server):
    create = server.api.chat.completions.create
    completion = create(model="any", messages=HELLO)
    (choice,) = completion.choices
    assert (len(choice.message.content), choice.message.audio, choice.finish_reason) == (6, None, "stop")
    *chunks, last = create(model="any", messages=HELLO, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert last.usage == completion.usage and last.usage.completion_tokens == 6
    with_system = create(model="any", messages=[{"role": "system", "content": "abc"}, *HELLO], max_completion_tokens=2)
    assert with_system.usage.prompt_tokens == completion.usage.prompt_tokens + len("\nabc")
    assert (len(with_system.choices[0].message.content), with_system.choices[0].finish_reason) == (2, "length")


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus"])
def test_each_audio_format_holds_the_reply(server, kind):
    asked = ALOUD | {"audio": {"voice": "alloy", "format": kind}}
    audio = server.api.chat.completions.create(messages=HELLO, **asked).choices[0].message.audio
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(audio.data)))
    wanted = np.frombuffer(whole(server, HELLO)[2], "<i2") / 2**15
    assert rate == 24_000 and np.corrcoef(samples[: len(wanted)], wanted)[0, 1] > 0.9


def test_models_and_health(server):
    (model,) = server.api.models.list()
    assert model.id == "drvoice-export" and server.api.models.retrieve(model.id) == model
    assert server.client.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="drvoice-export"):
        server.api.models.retrieve("another")


REFUSED = {
    "tools: This server does not": {"tools": [{"type": "function", "function": {"name": "f"}}]},
    "n: Input should be 1": {"n": 2},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "no voice 'bob'. Use one of: 'default'": {"audio": {"voice": "bob", "format": "wav"}},
    "audio.format": {"audio": {"voice": "alloy", "format": "aac"}},
    "must be pcm16": {"audio": {"voice": "alloy", "format": "wav"}, "stream": True},
    "give modalities": {"modalities": ["text"]},
    "messages: Field required": {"messages": []},
    "must take turns": {"messages": HELLO * 2},
    "at most 400": {"messages": HELLO * 401},
    "has expired": {"messages": [*HELLO, {"role": "assistant", "audio": {"id": "audio_0"}}, *HELLO]},
    "image_url": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
    "text is empty": {"messages": [{"role": "user", "content": " "}]},
    "over 8,000 characters": {"messages": [{"role": "user", "content": "x" * 8001}]},
    "longer than 5 s": {"messages": [spoken(tone(6).samples)], "stream": True},
    "is silent": {"messages": [spoken(np.zeros(8000))]},
    "over 1 MB": {"messages": [spoken(tone(25).samples)]},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_request_that_cannot_be_honoured_is_refused_with_its_cause(server, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        server.api.chat.completions.create(**{"messages": HELLO} | ALOUD | REFUSED[cause])
    assert 400 <= refusal.value.status_code < 500 and refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"[" * 100_000, b'{"messages": [{"role": "user", "content": "\\ud800"}]}']
)
def test_a_body_that_is_no_request_is_refused(server, body):
    assert server.client.post("/v1/chat/completions", content=body).status_code == 400


def test_other_origins_may_not_call_it(server):
    with pytest.raises(openai.PermissionDeniedError):
        server.api.chat.completions.create(
            model="any", messages=HELLO, extra_headers={"Origin": "http://example.invalid"}
        )
