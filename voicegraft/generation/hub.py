"""Exports on the Hugging Face Hub: fetching one by its name, and the README that presents one there."""

import re
import textwrap
from pathlib import Path

import yaml

from voicegraft.errors import VoicegraftError
from voicegraft.generation.card import ModelCard

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
README = """\
---
{metadata}---

# A speaking model, made with voicegraft

This `{method}` model was trained for {step:,} steps. It writes a reply and speaks it at once.

## Use

Install voicegraft with its `serve` extra. `MODEL` is this folder, or its name on the Hub.

```sh
voicegraft serve MODEL    # a page to talk on, and an OpenAI-style API
voicegraft speak MODEL --audio question.wav --out reply.wav
```

## Parts

`model.safetensors` holds the {parameters:,} values that were trained, and `voicegraft.json` describes them. These
pretrained parts are fetched when the model loads, and have licences of their own:

{parts}
"""
SYSTEM_PROMPT = """
## System prompt

A conversation that brings no system prompt gets this one:

{}
"""


def is_hub_name(location: str | Path) -> bool:
    """Returns whether it is `owner/name`, with any `@revision`. Where `owner` is a folder, it is a mistyped path."""
    name = Path(location).as_posix()
    return bool(HUB_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def fetch_export(name: str | Path, first_file: str, other_file: str) -> Path:
    """Returns the folder in the Hub's cache that holds these two files, of one commit. Nothing else is fetched."""
    from huggingface_hub import hf_hub_download

    found = HUB_NAME.fullmatch(Path(name).as_posix())
    assert found
    try:
        folder = Path(hf_hub_download(found["repository"], first_file, revision=found["revision"])).parent
        hf_hub_download(found["repository"], other_file, revision=folder.name)
    except Exception as error:  # the hub client raises its HTTP library's errors too
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise VoicegraftError(f"{name} is no folder or file here, nor an export on the Hub: {reason}") from error
    return folder


def readme_of(card: ModelCard, parameters: int) -> str:
    """Returns a model card in the Hub's sense: Markdown under YAML metadata."""
    metadata = {
        "library_name": "voicegraft",
        "pipeline_tag": "any-to-any",
        "tags": ["voicegraft", card.method, "speech-to-speech", "text-to-speech"],
    }
    # The Hub refuses a base model that is a folder.
    if bases := [name for name in card.pretrained_names if HUB_NAME.fullmatch(name)]:
        metadata["base_model"] = bases
    parts = [
        name if HUB_NAME.fullmatch(name) else Path(name).name for name in (*card.pretrained_names, card.codec.name)
    ]
    text = README.format(
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        method=card.method,
        step=card.step,
        parameters=parameters,
        parts=_literal("\n".join(parts)),
    )
    return text + SYSTEM_PROMPT.format(_literal(card.system)) if card.system else text


def _literal(text: str) -> str:
    """Indents a text, so that Markdown shows all of it as it is."""
    return textwrap.indent(text, "    ")
