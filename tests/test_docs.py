"""The docs' commands, run as they stand. Only training on real models is made shorter."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import soundfile

from tests.support import command, tone
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.generation import load_model
from voicegraft.training.checkpoint_files import checkpoint_steps

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(name, *fit_options):
    """Python blocks share their names, and one with a title is saved as that file."""
    blocks = re.findall(r'```(bash|python)(?: title="(.*?)")?\n(.*?)```', (ROOT / "docs" / name).read_text(), re.DOTALL)
    names = {}
    for language, title, code in blocks:
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for program, *arguments in map(shlex.split, code.replace("\\\n", " ").splitlines()):
                assert program == "voicegraft"
                command(*arguments, *(fit_options if arguments[0] == "fit" else ()))
    return names


def test_the_page_on_training_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    run_page("python.md")
    assert soundfile.info("hello.wav").duration > 0 and checkpoint_steps(Path("runs/mine")) == [6, 4, 3, 2]


def test_the_readmes_python_lines_train_a_model_that_loads(tmp_path, monkeypatch):
    """With the real Whisper, but two short steps."""
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    small = 'DialogueDataModule("packaged:train", rows_per_step=1, row_positions=48, row_audio_steps=300)'
    for whole, short in {"150": "1", "1100": "1", "Selection()": "Selection(4)"}.items():
        code = code.replace(whole, short)
    names = {}
    exec(code.replace('DialogueDataModule("packaged:train")', small), names)
    assert load_model(names["trainer"].checkpoint_callback.best_model_path).card.step == 2


def test_the_tutorial_and_then_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = next(iter(ShardSet.open("packaged:test"))).turns[0]
    user.clip.audio.save_wav(tmp_path / "recordings" / "001.wav")
    (tmp_path / "recordings" / "001.txt").write_text(user.transcript)
    run_page("tutorial.md", "--stages.next_token.steps=1", "--stages.mtp.steps=20", "--model.tap_layer=3")
    assert soundfile.info(tmp_path / "reply.wav").duration > 0
    run_page("speaking.md")
    assert soundfile.info(tmp_path / "streamed.wav").duration > 0


def test_the_page_on_extending(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for example in ("plugins/my_parts.py", "callbacks/my_callbacks.py"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    for name in ("good_morning", "thank_you"):
        tone().save_wav(tmp_path / "named" / f"{name}.wav")
    run_page("extending.md")
    assert [dialogue.turns[1].content for dialogue in ShardSet.open("shards")] == ["good morning", "thank you"]
    assert soundfile.info(tmp_path / "reply.wav").samplerate == 16000
    assert checkpoint_steps(Path("runs/augmented")) == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '.')}$", path.read_text(), re.M | re.I), anchor
