"""Mimi with its real weights; DAC, EnCodec and S3 with small random ones."""

import random
import re
from itertools import islice

import pytest
import s3tokenizer.model_v2
import torch
import transformers

from tests.support import tone
from voicegraft.audio import Audio
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs import CosyVoiceCodec, DacCodec, EncodecCodec, MimiCodec, pretrained_codec


def clips():
    spoken = [dialogue.turns[0].clip.audio for dialogue in islice(ShardSet.open("packaged:test"), 3)]
    return [*spoken, Audio(spoken[0].samples[:9001], 22050), tone(0.01)]


def random_dac(folder):
    sizes = {
        "encoder_hidden_size": 4,
        "decoder_hidden_size": 16,
        "n_codebooks": 3,
        "codebook_size": 32,
        "codebook_dim": 4,
    }
    transformers.DacModel(transformers.DacConfig(downsampling_ratios=[2, 4, 4, 8], **sizes)).save_pretrained(folder)
    return DacCodec(2, str(folder))


def random_encodec(folder):
    model = transformers.EncodecModel(transformers.EncodecConfig(hidden_size=8, num_filters=2, codebook_size=1024))
    for name, weight in model.named_parameters():
        weight.data *= "bias" not in name  # or they would drown the sound
    scale = model.encoder(clips()[0].samples[None, None]).std().item()
    for layer in model.quantizer.layers:  # they start as zeros, which would give one code for everything
        layer.codebook.embed.normal_(std=scale)
    model.save_pretrained(folder)
    return EncodecCodec(3, str(folder))


def random_s3(folder):
    codec, config = (
        CosyVoiceCodec(),
        s3tokenizer.model_v2.ModelConfig(n_audio_state=128, n_audio_head=2, n_audio_layer=1),
    )
    codec.tokenizer = s3tokenizer.model_v2.S3TokenizerV2("speech_tokenizer_v2_25hz", config).eval()
    for weight in codec.tokenizer.parameters():
        weight.data *= 3
    return codec


@pytest.mark.parametrize("make", [lambda _: MimiCodec(), random_dac, random_encodec, random_s3])
def test_a_batch_gives_the_tokens_of_one_clip_at_a_time(tmp_path, make):
    torch.manual_seed(0)
    codec, audios = make(tmp_path), clips()
    identity, together = codec.identity, codec.encode_many(audios)
    assert [tokens.tolist() for tokens in together] == [codec.encode(audio).tolist() for audio in audios]
    tokens = together[0]
    assert len(tokens) / identity.token_rate == pytest.approx(audios[0].seconds, abs=1 / identity.frame_rate)
    assert (tokens // identity.codebook_size).tolist() == [*range(identity.codebooks)] * (
        len(tokens) // identity.codebooks
    )
    assert len(tokens.unique()) > 2 * identity.codebooks
    if not codec.decoder_problem:
        assert identity.load().decode(tokens).seconds == pytest.approx(audios[0].seconds, abs=0.1)


def test_mimi_gives_the_models_own_codes_and_a_long_clip_loses_no_frame(monkeypatch):
    codec = MimiCodec(2)
    samples = torch.cat([audio.at_rate(24000) for audio in clips()[:2]])[: 60 * 1920]
    untouched = transformers.MimiModel.from_pretrained(codec.name)
    own = untouched.encode(samples[None, None], num_quantizers=2).audio_codes[0].T
    assert torch.equal(codec.encode_frames(Audio(samples, 24000)), own)
    monkeypatch.setattr(pretrained_codec, "WINDOW_SECONDS", 2)  # its 10 s of context reach back to the start
    assert torch.equal(codec.encode_frames(Audio(samples, 24000)), own)
    assert codec.identity.revision == ShardSet.open("packaged:test").codec.revision


def test_mimi_in_bf16_is_the_same_codec_and_gives_nearly_the_same_codes():
    exact, quick = MimiCodec(), MimiCodec(precision="bf16-mixed")
    wanted, found = (torch.cat(codec.encode_many(clips()[:2])) for codec in (exact, quick))
    assert 0.85 < (wanted == found).float().mean() < 1
    assert quick.identity == exact.identity
    assert torch.equal(quick.decode(wanted[:40]).samples, exact.decode(wanted[:40]).samples)


@pytest.mark.parametrize("seconds", [30, 31, 52.5, 53, 55, 56.04, 79])
def test_s3_gives_25_tokens_for_every_second_and_the_librarys_own_where_it_loses_none(seconds):
    torch.manual_seed(0)
    codec = random_s3(None)
    samples = torch.cat([audio.samples for audio in clips()[:3]]).repeat(20)[: round(seconds * 16000)]
    tokens = codec.encode(Audio(samples, 16000))
    assert len(tokens) == pytest.approx(25 * seconds, abs=0.5)
    own, (length,) = codec.tokenizer.quantize(*s3tokenizer.padding([s3tokenizer.log_mel_spectrogram(samples)]))
    compared = len(tokens) if length == len(tokens) else length - 50
    assert (tokens[:compared] == own[0, :compared]).float().mean() > 0.99  # padding may tip a rounding


def test_s3_versions_are_told_apart_and_no_program_travels_with_the_tokens():
    codec = CosyVoiceCodec(2, repository="r", model_dir="m", voice="v.wav", python="/bin/anything")
    assert codec.identity == CosyVoiceCodec().identity != CosyVoiceCodec(3).identity
    assert codec.identity.spec["init_args"] == {"version": 2}
    with pytest.raises(VoicegraftError, match="decoder is not set up"):
        codec.identity.load().decode(torch.tensor([1, 2]))


@pytest.fixture
def decoder_setup(tmp_path):
    """Every path is right, but the repository holds no code."""
    for package in ("cosyvoice", "third_party/Matcha-TTS/matcha"):
        (tmp_path / "repository" / package).mkdir(parents=True)
    (tmp_path / "weights").mkdir()
    for name in ("cosyvoice2.yaml", "flow.pt", "hift.pt", "campplus.onnx", "speech_tokenizer_v2.onnx"):
        (tmp_path / "weights" / name).touch()
    tone(1.5).save_wav(tmp_path / "voice.wav")
    places = {"repository": "repository", "model_dir": "weights", "voice": "voice.wav"}
    return {argument: str(tmp_path / name) for argument, name in places.items()}


@pytest.mark.parametrize("argument", ["repository", "model_dir", "voice", "python"])
@pytest.mark.parametrize("wrong", ["absent", "repository/cosyvoice"])
def test_a_mistyped_decoder_path_is_refused_by_name_in_one_line(tmp_path, decoder_setup, argument, wrong):
    codec = CosyVoiceCodec(**decoder_setup | {argument: str(tmp_path / wrong)})
    with pytest.raises(VoicegraftError, match=re.escape(f"The codec's {argument}={tmp_path / wrong} ")) as refusal:
        codec.decode(torch.tensor([1, 2]))
    assert "\n" not in str(refusal.value)


def test_an_interpreter_without_the_requirements_is_named_in_one_line(tmp_path, decoder_setup):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nprintf 'Traceback:\\n  a line\\nNo module named whisper\\n' >&2\nexit 1\n")
    python.chmod(0o755)
    with pytest.raises(VoicegraftError, match=f"^[^\n]*python={re.escape(str(python))}.*No module named whisper$"):
        CosyVoiceCodec(**decoder_setup, python=str(python)).decode(torch.tensor([1, 2]))


def test_mimi_streamed_or_whole_equals_the_models_own_decode():
    codec, rng = MimiCodec(), random.Random(0)
    tokens = torch.cat([each.turns[1].tokens for each in islice(ShardSet.open("packaged:test"), 5)])
    assert len(tokens) / codec.identity.token_rate > 11  # past the 10 s that its transformer looks back
    stream, chunks, left = codec.open_stream(), [], tokens
    for frames in [1, 1, 2, *(rng.randint(1, 30) for _ in tokens)]:
        if len(left):
            chunks += stream.push(left[: 4 * frames])
            assert len(chunks[-1].samples) == min(frames, len(left) // 4) * codec.hop
        left = left[4 * frames :]
    streamed = torch.cat([chunk.samples for chunk in [*chunks, *stream.finish()]])
    wanted = codec.model.decode(codec.frames_of(tokens).T[None]).audio_values.flatten()
    torch.testing.assert_close([streamed, codec.decode(tokens).samples], [wanted, wanted], atol=1e-5, rtol=0)


def test_mimi_sounds_replies_together_as_it_does_alone_wherever_each_has_got_to():
    codec = MimiCodec()
    replies = [each.turns[1].tokens[:60] for each in islice(ShardSet.open("packaged:test"), 3)]
    streams = [codec.open_stream() for _ in replies]
    chunks = [list(tokens.split(4 * frames)) for tokens, frames in zip(replies, (4, 7, 15), strict=True)]
    sounds = [[], [], []]
    for due in ([0], [0, 1], [2, 1, 0], [1, 0]):
        pushed = streams[0].push_many([streams[row] for row in due], [chunks[row].pop(0) for row in due])
        for row, audios in zip(due, pushed, strict=True):
            sounds[row] += [audio.samples for audio in audios]
    alone = [codec.decode(tokens).samples for tokens in replies]
    torch.testing.assert_close(list(map(torch.cat, sounds)), alone, atol=1e-5, rtol=0)


def test_a_codec_that_cannot_stream_sounds_the_whole_reply_at_its_end(tmp_path):
    codec = random_dac(tmp_path)
    tokens = codec.encode(tone())
    (only,) = codec.decode_stream(tokens.split(4))
    assert torch.equal(only.samples, codec.decode(tokens).samples)
