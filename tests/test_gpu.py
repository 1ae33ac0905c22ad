"""Each GPU path against the plain one, on tiny random networks. `make test-gpu` runs it, and needs no network."""

import functools
import sys
from importlib.util import find_spec

import pytest
import soundfile
import torch

from tests.support import command
from tests.support.cluster import Run, launch, relative_difference
from tests.support.stock import Parts
from voicegraft.generation import ReplyOptions, Sampling, load_model
from voicegraft.kernels import attention, self_check
from voicegraft.kernels.stepper import cuda_graph

METHODS = ["prime", "drvoice"]
BF16_GRADIENTS = 0.1  # a wrong mask or position differs by about 1
BF16_LOSSES = 0.02


@pytest.fixture(scope="module", autouse=True)
def device(request):
    if torch.cuda.is_available():
        return "cuda"
    return "cpu" if request.config.getoption("--rehearse-gpu") else pytest.skip("there is no GPU")


@pytest.fixture
def gpu(device):
    return torch.device("cuda", 0) if device == "cuda" else pytest.skip("a CPU has no such path")


@pytest.fixture(scope="module")
def fit(device, shards):
    def fit(run, method, *options, quick_paths=True):
        """In a process of its own, since each checks a quick path only once."""
        shared = [f"--trainer.accelerator={device}", "--trainer.devices=1", "--trainer.precision=bf16-mixed"]
        arguments = run.arguments("--trainer.callbacks.gradients_at=0", *Parts(method, shards).options(), *shared)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(self_check.SWITCH, str(int(quick_paths)))
            log = launch([sys.executable, "-m", "voicegraft", *arguments, *options])
        assert "Not using" not in log
        return run

    return fit


@pytest.fixture(scope="module")
def plain(fit, tmp_path_factory):
    return functools.cache(lambda method: fit(Run(tmp_path_factory.mktemp(method), []), method, quick_paths=False))


def assert_alike(run, plain_run):
    gradients = (torch.load(each.folder / "gradients.pt", map_location="cpu") for each in (run, plain_run))
    assert relative_difference(*gradients) < BF16_GRADIENTS
    assert run.ids() == plain_run.ids()
    assert run.series("loss") == pytest.approx(plain_run.series("loss"), rel=BF16_LOSSES)


def test_variable_length_attention_passes_its_check(gpu):
    assert attention.has_varlen(gpu), self_check.refused


@pytest.mark.parametrize("method", METHODS)
def test_a_compiled_run_that_is_continued_follows_the_plain_one(fit, plain, tmp_path, method):
    run = Run(tmp_path, [])
    for stop in (4, 6):
        fit(run, method, "--model.compile_layers=true", f"--trainer.max_steps={stop}")
    assert run.status()["state"] == "finished"
    assert_alike(run, plain(method))


@pytest.mark.parametrize(("method", "strategy"), [("prime", "ddp"), ("drvoice", "fsdp"), ("drvoice", "zero2")])
def test_each_strategy_follows_one_device(fit, plain, device, tmp_path, method, strategy):
    if strategy == "zero2" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    ranks = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    options = [f"--trainer.strategy={strategy}", f"--trainer.devices={ranks}", "--model.activation_checkpointing=true"]
    assert_alike(fit(Run(tmp_path, []), method, *options), plain(method))


@pytest.mark.parametrize("method", METHODS)
def test_replayed_graphs_give_the_plain_replies(plain, gpu, method):
    options = ReplyOptions(speech_sampling=Sampling(), max_text_tokens=12, max_seconds=2)
    captures = []
    replies = []
    for capture in (None, lambda step: captures.append(step) or cuda_graph(step)):
        model = load_model(plain(method).folder, gpu, dtype=torch.float32)
        model.capture = capture
        conversation = model.conversation(options)
        turns = [conversation.reply(words) for words in ("red fox", "over a hill " * 25)]  # which outgrows a cache
        replies.append([(reply.text_ids, reply.speech_tokens.tolist()) for reply in turns])
    assert len(captures) > 2 and not self_check.refused
    assert replies[0] == replies[1]


@pytest.mark.parametrize("method", METHODS)
def test_speak_with_its_defaults(plain, device, tmp_path, method):
    command("speak", plain(method).folder, f"--device={device}", "--text=red fox", "--out", tmp_path / "reply.wav")
    assert soundfile.info(tmp_path / "reply.wav").samplerate == 8000 and not self_check.refused
