"""Small real parts for tests: a codec that needs no weights, corpora, and ways to run the command line."""

import contextlib
import io
import json
import random
import tarfile

import torch
import transformers

from voicegraft.audio import Audio
from voicegraft.cli.main import main
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.generation import Sampling
from voicegraft.speech_codecs import Codec, CodecIdentity
from voicegraft.speech_codecs.base import SoundStream

WORDS = ["red", "fox", "runs", "over", "a", "hill", "and", "sleeps"]


class ToneCodec(Codec):
    """A frame is 40 ms of a tone, and its code is the pitch."""

    RATE, FRAME = 8000, 320

    def __init__(self, codebooks: int = 1, size: int = 16):
        self.codebooks, self.size = codebooks, size

    @property
    def identity(self):
        return CodecIdentity("tones", "1", self.codebooks, self.size, self.RATE / self.FRAME, self.spec())

    def encode_frames(self, audio):
        samples = audio.at_rate(self.RATE)
        frames = torch.nn.functional.pad(samples, (0, -len(samples) % self.FRAME)).view(-1, self.FRAME)
        return (torch.fft.rfft(frames).abs().argmax(dim=1) // 8 % self.size)[:, None].expand(-1, self.codebooks)

    def decode_frames(self, codes):
        phase = 2 * torch.pi * (codes[:, :1] * 8 + 4) * torch.arange(self.FRAME) / self.FRAME
        return Audio(0.5 * phase.sin().flatten(), self.RATE)

    def open_stream(self):
        return _ToneStream(self)


class _ToneStream(SoundStream):
    def push(self, tokens):
        yield self._codec.decode(tokens)


def speech(frames, seed=0, codebooks=1, size=16):
    codes = torch.randint(size, (frames, codebooks), generator=torch.Generator().manual_seed(seed))
    return (codes + torch.arange(codebooks) * size).flatten()


def exchange(prompt, reply, tokens=None, **assistant):
    return Turn("user", prompt), Turn("assistant", reply, tokens=tokens, **assistant)


def dialogues(count, prefix="d", frames=(5, 40), codebooks=1, seed=0, varied=False):
    """With `varied`, some users speak and some replies are text alone."""
    rng = random.Random(f"{prefix}{seed}")
    for number in range(count):
        prompt, reply = (" ".join(rng.choices(WORDS, k=rng.randint(1, 4))) for _ in range(2))
        tokens = speech(rng.randint(*frames), rng.randrange(2**31), codebooks)
        user, assistant = exchange(prompt, reply, None if varied and number % 3 == 0 else tokens)
        if varied and number % 2:
            user = Turn("user", transcript=prompt, clip=Clip.from_audio(tone(pitch=200 + 50 * number)))
        yield Dialogue(f"{prefix}{number}", (user, assistant))


def corpus(folder, count, shard_size=50, codebooks=1, **options):
    made = dialogues(count, folder.name, codebooks=codebooks, **options)
    write_shards(made, folder, ToneCodec(codebooks).identity, shard_size)
    return str(folder)


def tone(seconds=0.5, rate=16000, pitch=440):
    return Audio(0.5 * torch.sin(2 * torch.pi * pitch * torch.arange(round(seconds * rate)) / rate), rate)


def tiny_judge(folder):
    """A random CTC model. What it hears is nonsense, but it follows the sound, and takes no time."""
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({symbol: n for n, symbol in enumerate(["<pad>", "<unk>", *"|ab"])}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=5, conv_dim=[8] * 7, **sizes)
    tokenizer, features = (
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    for part in (transformers.Wav2Vec2ForCTC(config), tokenizer, features):
        part.save_pretrained(folder)
    return folder


def scripted(choices):
    """A sampler that makes the given choices, and the list in which it keeps the logits that it was shown."""
    remaining, shown = iter(choices), []

    class Scripted(Sampling):
        def choose(self, logits, generator):
            shown.append(logits.clone())
            return next(remaining)

    return Scripted(), shown


def command(*arguments):
    """Runs the command line in this process and returns its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([str(argument) for argument in arguments])
    return output.getvalue()


def result(*arguments):
    return json.loads(command(*arguments, "--json"))


def refusal(*arguments):
    """The message of a command that must fail cleanly."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            command(*arguments)
        except SystemExit as exit_:
            assert exit_.code
            return errors.getvalue()
    raise AssertionError(f"{arguments} succeeded")


def damage(shard, samples):
    with tarfile.open(shard) as tar:
        offsets = [member.offset_data + 130 for member in tar if member.name.endswith(".npy")]
    data = bytearray(shard.read_bytes())
    for sample in samples:
        data[offsets[sample]] ^= 1  # one bit of one token: the sample would still decode
    shard.write_bytes(data)
