"""Our side of CosyVoice2's decoder, in its real process, with a stand-in for the official code."""

import hashlib
import json
from dataclasses import replace

import huggingface_hub
import pytest
import s3tokenizer
import torch

from tests.support import tone
from tests.support.modules import build_prime
from tests.support.speech_models import prime_model
from voicegraft.errors import VoicegraftError
from voicegraft.generation import AudioChunk, ReplyOptions
from voicegraft.speech_codecs import CosyVoiceCodec, cosyvoice
from voicegraft.speech_codecs.cosyvoice_decoder import MODEL_FILES

# Its sound is one sample for each token, whose value is the voice recording's number of tokens.
STAND_IN = {
    "cosyvoice/cli/model.py": """
import json, os, pathlib, torch
class CosyVoice2Model:
    def __init__(self, llm, flow, hift):
        self.flow, self.device, self.hift_cache_dict = flow, "cpu", {}
    def token2wav(self, token, prompt_token, token_offset, finalize, **others):
        with pathlib.Path(__file__).parents[2].joinpath("calls.jsonl").open("a") as file:
            print(json.dumps({"tokens": token.shape[1], "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}), file=file)
        length = token.shape[1] - token_offset - (0 if finalize else self.flow.pre_lookahead_len)
        return torch.full((1, length), float(prompt_token.shape[1]))
""",
    "hyperpyyaml.py": """
import torch
def load_hyperpyyaml(file, overrides):
    flow = torch.nn.Identity()
    flow.pre_lookahead_len = 3
    return {"flow": flow, "hift": flow, "feat_extractor": lambda wide: torch.zeros(1, 80, wide.shape[1] // 480)}
""",
    "whisper.py": "import torch\ndef log_mel_spectrogram(narrow, n_mels): return torch.zeros(1, n_mels, 1)",
    "onnxruntime.py": """
import types, numpy
class InferenceSession:
    def __init__(self, path, providers): self.ports = range(2 if "tokenizer" in path.rpartition("/")[2] else 1)
    def get_inputs(self): return [types.SimpleNamespace(name=port) for port in self.ports]
    def run(self, outputs, feed): return [numpy.zeros(750)]
""",
    "third_party/Matcha-TTS/matcha/__init__.py": "",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosyvoice")
    for name, code in STAND_IN.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
    for name in MODEL_FILES:
        torch.save({}, folder / name) if name.endswith(".pt") else (folder / name).touch()
    for name, seconds in (("Ann", 1.2), ("bob", 2)):
        tone(seconds).save_wav(folder / "voices" / f"{name}.wav")
    return folder


@pytest.fixture(scope="module")
def codec(folder):
    codec = CosyVoiceCodec(repository=str(folder), model_dir=str(folder), voice=str(folder / "voices"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
        codec.to(torch.device("cuda", 1))
        codec.decode(torch.tensor([1]))
    return codec


def calls(folder):
    return [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]


def test_the_decoder_sees_only_its_ranks_gpu(codec, folder):
    assert calls(folder)[0]["gpus"] == "6"


@pytest.mark.parametrize(("speaker", "voice_tokens"), [(None, 30), ("ann", 30), ("Bob", 50)])
def test_a_reply_has_its_speakers_voice_whole_and_streamed(codec, speaker, voice_tokens):
    model = prime_model(build_prime(speakers=["ann", "bob"]))
    model.codec = codec
    options = ReplyOptions(speaker=speaker, max_text_tokens=2, max_seconds=0.2)
    *chunks, reply = model.conversation(options).stream("hi")
    streamed = torch.cat([chunk.audio.samples for chunk in chunks if isinstance(chunk, AudioChunk)])
    assert set(streamed.tolist()) == set(model.audio(reply).samples.tolist()) == {voice_tokens}
    with pytest.raises(VoicegraftError, match="no recording named cy"):
        model.audio(replace(reply, speaker="cy"))


@pytest.mark.parametrize("chunk", [8, 25, 400])
def test_a_stream_of_30_seconds_costs_no_more_than_the_official_loop(codec, folder, chunk):
    before = len(calls(folder))
    sounds = list(codec.decode_stream(torch.zeros(750, dtype=torch.long).split(chunk)))
    assert sum(len(sound.samples) for sound in sounds) == 750
    # Hops of 25, 50 and then 100 tokens, the first after 20 that fill the voice's last chunk; each looks 3 ahead.
    official = [*(end + 3 for end in (45, *range(95, 748, 100))), 750]
    decoded = [call["tokens"] for call in calls(folder)[before:]]
    assert decoded == official if chunk <= 25 else set(decoded) < set(official)


def test_the_tokenizer_comes_from_the_hub_and_is_checked(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"weights")
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: asked.append(name) or tmp_path / "file")
    with pytest.raises(VoicegraftError, match="checksum differs"):
        _ = CosyVoiceCodec().tokenizer
    assert asked == [("FunAudioLLM/CosyVoice2-0.5B", "speech_tokenizer_v2.onnx")]

    right = cosyvoice.TOKENIZERS[2]._replace(sha256=hashlib.sha256(b"weights").hexdigest())
    monkeypatch.setitem(cosyvoice.TOKENIZERS, 2, right)
    monkeypatch.setattr(s3tokenizer.S3TokenizerV2, "init_from_onnx", lambda self, path: asked.append(path))
    with torch.device("meta"):
        assert isinstance(CosyVoiceCodec().tokenizer, s3tokenizer.S3TokenizerV2) and asked[-1] == tmp_path / "file"


def test_the_checksums_are_those_that_s3tokenizer_knows():
    assert all(s3tokenizer._SHA256S[each.name] == each.sha256 for each in cosyvoice.TOKENIZERS.values())
