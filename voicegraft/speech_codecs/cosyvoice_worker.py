"""Runs CosyVoice2's flow and vocoder in the interpreter that its repository needs. It imports nothing of ours.

Usage: python cosyvoice_worker.py REPOSITORY MODEL_DIR
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

STREAM = "stream"
CHUNK_TOKENS = 25  # the flow was trained on chunks of this many, counted from the start of the voice's own tokens


class Decoder:
    """Turns S3 tokens into 24 kHz sound in one voice, whole or as a stream."""

    def __init__(self, model_dir: Path, voice: dict[str, list[float]]) -> None:
        import onnxruntime
        import torch
        import whisper
        from cosyvoice.cli.model import CosyVoice2Model
        from hyperpyyaml import load_hyperpyyaml
        from torchaudio.compliance import kaldi

        with (model_dir / "cosyvoice2.yaml").open(encoding="utf-8") as file:
            parts = load_hyperpyyaml(file, overrides={"llm": None})  # its text-to-token LM is what our models replace
        self.model = CosyVoice2Model(None, parts["flow"], parts["hift"])
        for name in ("flow", "hift"):
            weights = torch.load(model_dir / f"{name}.pt", map_location="cpu", weights_only=True)
            parts[name].load_state_dict({key.removeprefix("generator."): value for key, value in weights.items()})
            parts[name].to(self.model.device).eval()

        def infer(name: str, *inputs: Any) -> Any:
            network = onnxruntime.InferenceSession(str(model_dir / name), providers=["CPUExecutionProvider"])
            feed = {port.name: value.numpy() for port, value in zip(network.get_inputs(), inputs, strict=True)}
            return torch.from_numpy(network.run(None, feed)[0]).reshape(1, -1)

        narrow, wide = (torch.tensor([voice[rate]]) for rate in ("16000", "24000"))
        mel = whisper.log_mel_spectrogram(narrow, n_mels=128)
        bank = kaldi.fbank(narrow, num_mel_bins=80, dither=0)
        tokens = infer("speech_tokenizer_v2.onnx", mel, torch.tensor([mel.shape[2]], dtype=torch.int32))
        frames = parts["feat_extractor"](wide).transpose(1, 2)
        length = min(tokens.shape[1], frames.shape[1] // 2)  # two frames for each token
        self.voice = {
            "prompt_token": tokens[:, :length].int(),
            "prompt_feat": frames[:, : 2 * length],
            "embedding": infer("campplus.onnx", (bank - bank.mean(dim=0))[None]),
        }
        self.tokens: list[int] = []
        self.spoken = 0

    def handle(self, action: str, tokens: list[int]) -> bytes:
        if action == "whole":
            self.model.hift_cache_dict["whole"] = None
            return self._sound(tokens, 0, "whole", finalize=True)
        if action == "start":
            self.tokens = []
            self.spoken = 0
            self.model.hift_cache_dict[STREAM] = None
        self.tokens += tokens
        if action == "end":
            return self._sound(self.tokens, self.spoken, STREAM, finalize=True) if self.tokens else b""
        lookahead = self.model.flow.pre_lookahead_len
        voice_tokens = self.voice["prompt_token"].shape[1]
        usable = len(self.tokens) - lookahead
        usable -= (voice_tokens + usable) % CHUNK_TOKENS
        if usable - self.spoken < CHUNK_TOKENS:
            return b""
        start = self.spoken
        self.spoken = usable
        return self._sound(self.tokens[: usable + lookahead], start, STREAM, finalize=False)

    def _sound(self, tokens: list[int], start: int, name: str, finalize: bool) -> bytes:
        import torch

        options = {"token_offset": start, "uuid": name, "stream": not finalize, "finalize": finalize}
        with torch.no_grad():
            return self.model.token2wav(torch.tensor([tokens]), **self.voice, **options).float().cpu().numpy().tobytes()


def serve(repository: Path, model_dir: Path) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    # Replaces this script's own folder, whose cosyvoice.py would hide the repository's package.
    sys.path[:1] = [str(repository), str(repository / "third_party" / "Matcha-TTS")]
    decoder = None
    for line in sys.stdin:
        request = json.loads(line)
        sound = decoder.handle(**request) if decoder else b""
        decoder = decoder or Decoder(model_dir, request)
        replies.write(b"%d\n" % (len(sound) // 4) + sound)
        replies.flush()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), Path(sys.argv[2]))
