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
LONGEST_HOP_TOKENS = 100  # each hop decodes all the tokens so far, so hops double up to this, as in the official loop


class Decoder:
    """Turns S3 tokens into 24 kHz sound, whole or as a stream."""

    def __init__(self, model_dir: Path) -> None:
        import torch
        from cosyvoice.cli.model import CosyVoice2Model
        from hyperpyyaml import load_hyperpyyaml

        with (model_dir / "cosyvoice2.yaml").open(encoding="utf-8") as file:
            parts = load_hyperpyyaml(file, overrides={"llm": None})  # its text-to-token LM is what our models replace
        self.model = CosyVoice2Model(None, parts["flow"], parts["hift"])
        for name in ("flow", "hift"):
            weights = torch.load(model_dir / f"{name}.pt", map_location="cpu", weights_only=True)
            parts[name].load_state_dict({key.removeprefix("generator."): value for key, value in weights.items()})
            parts[name].to(self.model.device).eval()
        self.model_dir = model_dir
        self.features = parts["feat_extractor"]
        self.voices: dict[str, dict[str, Any]] = {}
        self.tokens: list[int] = []
        self.spoken = 0
        self.hop = CHUNK_TOKENS

    def learn(self, voice: str, recording: dict[str, list[float]]) -> bytes:
        """Takes a voice's recording, at both of the rates that are needed."""
        import onnxruntime
        import torch
        import whisper
        from torchaudio.compliance import kaldi

        def infer(name: str, *inputs: Any) -> Any:
            network = onnxruntime.InferenceSession(str(self.model_dir / name), providers=["CPUExecutionProvider"])
            feed = {port.name: value.numpy() for port, value in zip(network.get_inputs(), inputs, strict=True)}
            return torch.from_numpy(network.run(None, feed)[0]).reshape(1, -1)

        narrow, wide = (torch.tensor([recording[rate]]) for rate in ("16000", "24000"))
        mel = whisper.log_mel_spectrogram(narrow, n_mels=128)
        bank = kaldi.fbank(narrow, num_mel_bins=80, dither=0)
        tokens = infer("speech_tokenizer_v2.onnx", mel, torch.tensor([mel.shape[2]], dtype=torch.int32))
        frames = self.features(wide).transpose(1, 2)
        length = min(tokens.shape[1], frames.shape[1] // 2)  # two frames for each token
        self.voices[voice] = {
            "prompt_token": tokens[:, :length].int(),
            "prompt_feat": frames[:, : 2 * length],
            "embedding": infer("campplus.onnx", (bank - bank.mean(dim=0))[None]),
        }
        return b""

    def handle(self, action: str, tokens: list[int], voice: str) -> bytes:
        if action == "whole":
            self.model.hift_cache_dict["whole"] = None
            return self._sound(tokens, 0, voice, "whole", finalize=True)
        if action == "start":
            self.tokens = []
            self.spoken = 0
            self.hop = CHUNK_TOKENS
            self.model.hift_cache_dict[STREAM] = None
        self.tokens += tokens
        start = self.spoken
        if action == "end":
            return self._sound(self.tokens, start, voice, STREAM, finalize=True) if self.tokens else b""
        lookahead = self.model.flow.pre_lookahead_len
        to_a_chunks_edge = -self.voices[voice]["prompt_token"].shape[1] % CHUNK_TOKENS
        while (end := (self.spoken or to_a_chunks_edge) + self.hop) + lookahead <= len(self.tokens):
            self.spoken = end
            self.hop = min(2 * self.hop, LONGEST_HOP_TOKENS)
        if self.spoken == start:
            return b""
        return self._sound(self.tokens[: self.spoken + lookahead], start, voice, STREAM, finalize=False)

    def _sound(self, tokens: list[int], start: int, voice: str, name: str, finalize: bool) -> bytes:
        import torch

        options = {"token_offset": start, "uuid": name, "stream": not finalize, "finalize": finalize}
        with torch.no_grad():
            sound = self.model.token2wav(torch.tensor([tokens]), **self.voices[voice], **options)
        return sound.float().cpu().numpy().tobytes()


def serve(repository: Path, model_dir: Path) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    # Replaces this script's own folder, whose cosyvoice.py would hide the repository's package.
    sys.path[:1] = [str(repository), str(repository / "third_party" / "Matcha-TTS")]
    decoder = Decoder(model_dir)
    for line in sys.stdin:
        request = json.loads(line)
        sound = decoder.learn(**request) if "recording" in request else decoder.handle(**request)
        replies.write(b"%d\n" % (len(sound) // 4) + sound)
        replies.flush()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), Path(sys.argv[2]))
