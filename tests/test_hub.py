"""Exports that are made for the Hugging Face Hub, and loaded from a stand-in for it on loopback."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from markdown_it import MarkdownIt

from tests.support import refusal, result
from voicegraft.generation import SavedModel, load_model

RUN = Path(__file__).parent / "formats" / "v2" / "prime-run"
SYSTEM = "Be brief.\n# <img src=x>\n```\n[a](b)"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    saved = SavedModel.read(RUN)
    module = saved.card.training.module
    module["init_args"]["tap_cache"]["folder"] = "/private/cache"
    training = replace(saved.card.training, val_data={"val": ["/private/val"]})
    SavedModel(replace(saved.card, test_data="/private/test", training=training), saved.weights).export(folder / "own")
    assert (folder / "own" / "voicegraft.json").read_text().count("/private") == 3
    out = folder / "export"
    result("export", folder / "own", "--out", out, "--dtype=bfloat16", f"--system={SYSTEM}", "--public")
    return out


@pytest.fixture
def hub(export, tmp_path, monkeypatch):
    """Serves the export as `team/voice`, and gives the paths that were asked for."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            is_known = self.path.startswith("/team/voice/resolve/")
            content = (export / Path(self.path).name).read_bytes() if is_known else b""
            self.send_response(200 if is_known else 404)
            self.send_header("X-Repo-Commit" if is_known else "X-Error-Code", "a" * 40 if is_known else "RepoNotFound")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = huggingface_hub.hf_hub_download
        place = {"endpoint": endpoint, "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", lambda *given, **named: download(*given, **named, **place)
        )
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield asked
        server.shutdown()


def test_the_readme_is_a_model_card_in_which_the_system_prompt_stays_text(export):
    card = huggingface_hub.ModelCard((export / "README.md").read_text())
    assert card.data.library_name == "voicegraft" and "prime-speech" in card.data.tags
    assert f"{SYSTEM}\n" in [token.content for token in MarkdownIt().parse(card.text) if token.type == "code_block"]


def test_a_public_export_in_bf16_has_its_weights_and_system_prompt_but_no_locations(export):
    saved, source = SavedModel.read(export), SavedModel.read(RUN)
    assert all(torch.equal(saved.weights[name], weight.bfloat16()) for name, weight in source.weights.items())
    assert not any(b"/private" in file.read_bytes() for file in export.iterdir())
    assert load_model(export).conversation().options.system == SYSTEM
    assert {weight.dtype for weight in saved.restore().network.parameters()} == {torch.float32}


def test_whoever_may_read_an_exports_card_may_read_its_weights(export):
    assert len({file.stat().st_mode for file in export.iterdir()}) == 1


def test_a_model_may_be_a_hub_name_with_a_revision(export, hub):
    spoken = [result("speak", model, "--text=hi", "--out=reply.wav") for model in (export, "team/voice@v1")]
    assert spoken[0] == spoken[1]
    assert hub[0] == "/team/voice/resolve/v1/voicegraft.json"
    assert hub[-1] == f"/team/voice/resolve/{'a' * 40}/model.safetensors"


def test_a_mistyped_path_is_not_sent_to_the_hub_and_an_unknown_name_is_explained(hub):
    Path("runs").mkdir()
    assert "neither an export nor a run folder" in refusal("export", "runs/typo", "--out=out") and not hub
    assert "nor an export on the Hub" in refusal("export", "team/other", "--out=out")
