"""Decoding users' recordings, whatever their headers claim."""

import io
import random
from itertools import islice

import av
import numpy as np
import pytest
import soundfile
import torch

from tests.support import tone
from tests.support.tars import recording
from voicegraft.audio import read_audio, read_measured
from voicegraft.corpus.dialogue import Clip
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.errors import VoicegraftError

# Bursts of noise make a lossy encoder change its bit rate and block size, and show any shift in time.
NOISE = (np.random.default_rng(0).uniform(-0.5, 0.5, 96_000) * (np.arange(96_000) % 9000 < 2500)).astype(np.float32)


def written(container, subtype=None, samples=NOISE):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, 16000, format=container, subtype=subtype)
    return buffer.getvalue()


def mp3_without_a_length():
    """Its loud start makes the length that follows from the first frame's bit rate far too short."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3", options={"write_xing": "0"}) as file:
        stream = file.add_stream("libmp3lame", rate=16000, layout="mono", options={"abr": "1", "b": "64000"})
        frame = av.AudioFrame.from_ndarray((NOISE * (np.arange(96_000) < 8000))[None], "flt", "mono")
        frame.sample_rate = 16000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


WRONG_LENGTHS = {
    "mp3 of a variable bit rate": (mp3_without_a_length, 6),
    "two mp3 files joined": (lambda: written("MP3") + b"ID3\4\0\0\0\0\0\x20" + bytes(32) + written("MP3"), 12),
    "wav written to a pipe": (lambda: written("WAV")[:40] + bytes(4) + written("WAV")[44:], 6),
    "flac written to a pipe": (lambda: written("FLAC")[:22] + bytes(4) + written("FLAC")[26:], 6),
}


@pytest.mark.parametrize("case", WRONG_LENGTHS)
def test_the_whole_recording_is_read_when_its_header_has_the_wrong_length(case):
    make, seconds = WRONG_LENGTHS[case]
    audio = read_audio(make())
    assert audio.seconds == pytest.approx(seconds, abs=0.3)
    assert torch.equal(read_measured(make(), audio.seconds).samples, audio.samples)


@pytest.mark.parametrize("name", ["a.sph", "A.WAV", "a.mp3"])
def test_nist_sphere_is_known_by_its_contents(tmp_path, name):
    (tmp_path / name).write_bytes(recording(container="NIST"))
    torch.testing.assert_close(read_audio(tmp_path / name).samples, tone().samples, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "encoding",
    ["WAV PCM_U8", "WAV PCM_24", "WAV DOUBLE", "WAV ULAW", "WAV IMA_ADPCM", "AIFF PCM_16", "FLAC PCM_24", "OGG VORBIS"],
)
def test_a_channel_and_any_stretch_of_it_have_the_samples_that_libsndfile_finds(encoding):
    data = written(*encoding.split(), samples=np.stack([NOISE[::-1], NOISE], axis=1))
    wanted = torch.from_numpy(soundfile.read(io.BytesIO(data), dtype="float32")[0])
    torch.testing.assert_close(read_audio(data).samples, wanted.mean(dim=1), atol=1e-5, rtol=0)
    assert torch.equal(read_measured(data, len(wanted) / 16000).samples, read_audio(data).samples)
    for first in range(8000, 88_000, 2000):
        stretch = read_audio(data, start=first / 16000, duration=0.5, channel=1)
        torch.testing.assert_close(stretch.samples, wanted[first : first + 8000, 1], atol=1e-5, rtol=0)


def test_stored_clips_decode_as_libsndfile_does_at_16_khz():
    (opus,) = (dialogue.turns[0].clip for dialogue in islice(ShardSet.open("packaged:test"), 1))
    for clip in (opus, Clip.from_audio(opus.audio)):
        samples, rate = soundfile.read(io.BytesIO(clip.data), dtype="float32")
        assert rate == clip.audio.rate == 16000 and torch.equal(clip.audio.samples, torch.from_numpy(samples))


@pytest.mark.parametrize("spoil", [lambda data: data[:-9000], lambda data: data[:9000] + bytes(40) + data[9040:]])
def test_a_damaged_flac_file_is_refused(spoil):
    with pytest.raises(VoicegraftError):
        read_audio(spoil(written("FLAC")))


PLAYLISTS = {
    "list.ffconcat": "ffconcat version 1.0\nfile other.mp3\n",
    "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n",
}


@pytest.mark.parametrize("name", PLAYLISTS)
def test_a_playlist_is_not_followed(tmp_path, name):
    (tmp_path / "other.mp3").write_bytes(written("MP3"))
    (tmp_path / name).write_text(PLAYLISTS[name])
    with av.open(tmp_path / name) as followed:
        assert next(followed.decode(audio=0)).samples
    with pytest.raises(VoicegraftError, match="not readable"):
        read_audio(tmp_path / name)


@pytest.mark.parametrize("container", ["WAV", "FLAC", "MP3", "OGG", "NIST", "AIFF"])
def test_a_mutated_file_gives_sound_or_a_clear_error(container):
    whole = written(container, samples=NOISE[:8000])
    rng = random.Random(container)
    for _ in range(150):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(3):
            data[rng.randrange(min(len(data), rng.choice([60, 200, 10**6])))] = rng.randrange(256)
        try:
            assert read_audio(bytes(data)).samples.isfinite().all()
        except VoicegraftError as error:
            assert str(error).startswith("the audio ")
