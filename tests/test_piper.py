"""Piper's flow and vocoder in PyTorch, against ONNX Runtime on the real voices."""

import shutil

import onnx
import onnxruntime
import pytest
import torch
from torchaudio.transforms import MelSpectrogram

from voicegraft.corpus.piper_decoder import SplitSession
from voicegraft.corpus.tts import PiperTextToSpeech, voice_files
from voicegraft.errors import VoicegraftError

VOICE = "en_US-ljspeech-medium"
TEXT = "Owls hunt at night."
LAST_SAMPLES = 4096  # these hear the padding to a whole grid of frames


@pytest.mark.parametrize("voice", [VOICE, "en_GB-cori-high"])
def test_in_fp32_the_split_network_gives_the_samples_of_onnx_runtime(voice):
    path, _ = voice_files(voice)
    ids = torch.randint(1, 100, (1, 21), generator=torch.Generator().manual_seed(0))
    inputs = {"input": ids, "input_lengths": torch.tensor([21]), "scales": torch.tensor([0.0, 1.0, 0.0])}
    inputs = {name: tensor.numpy() for name, tensor in inputs.items()}
    sessions = (onnxruntime.InferenceSession(path), SplitSession(path, onnxruntime.SessionOptions(), torch.float32))
    wanted, found = (torch.from_numpy(session.run(None, inputs)[0]).flatten() for session in sessions)
    assert len(found) == len(wanted) > 2 * LAST_SAMPLES
    torch.testing.assert_close(found[:-LAST_SAMPLES], wanted[:-LAST_SAMPLES], atol=1e-3, rtol=0)


def test_in_bf16_the_speech_keeps_its_length_and_its_spectrum():
    wanted, found = (PiperTextToSpeech(each).say(TEXT, VOICE, steady=True) for each in ("32-true", "bf16-mixed"))
    assert (found.rate, len(found.samples)) == (wanted.rate, len(wanted.samples))
    spectrum = MelSpectrogram(wanted.rate, n_fft=1024, n_mels=40, power=1)
    error = (spectrum(found.samples) - spectrum(wanted.samples)).norm() / spectrum(wanted.samples).norm()
    assert 0 < error < 0.1


def test_by_default_the_reply_voice_is_exact():
    wanted, found = (PiperTextToSpeech(each).say(TEXT, VOICE, steady=True) for each in ("32-true", None))
    assert torch.equal(found.samples, wanted.samples)


def test_another_precision_and_another_network_are_refused_by_name(tmp_path):
    with pytest.raises(VoicegraftError, match="precision must be 32-true or bf16-mixed"):
        PiperTextToSpeech("fp8")
    model = onnx.load(voice_files(VOICE)[0])
    next(node for node in reversed(model.graph.node) if node.op_type == "Tanh").op_type = "Softsign"
    onnx.save(model, tmp_path / "odd.onnx")
    shutil.copy(voice_files(VOICE)[1], tmp_path / "odd.onnx.json")
    assert PiperTextToSpeech().say(TEXT, str(tmp_path / "odd.onnx"), steady=False).seconds > 0.5
    with pytest.raises(VoicegraftError, match=r"odd\.onnx is not laid out as Piper's own"):
        PiperTextToSpeech("bf16-mixed").say(TEXT, str(tmp_path / "odd.onnx"), steady=True)
