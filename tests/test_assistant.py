"""The assistant example's prompts and recipes. Its whole run takes hours, and is not repeated here."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support import result

EXAMPLE = Path(__file__).parent.parent / "examples" / "assistant"


def test_no_training_prompt_names_a_held_out_topic():
    script = runpy.run_path(str(EXAMPLE / "prompts.py"))
    prompts = script["training_prompts"]()
    assert len(prompts) == 16_500 and len(set(prompts)) > 16_400
    trained = " ".join(re.findall(r"\w+", " ".join(prompts).lower()))
    topics = {
        split: [topic for topic, _ in script["questions"](script["TOPICS"]["kinds"], split)]
        for split in ("val", "test")
    }
    assert len(topics["test"]) >= 100 and not set(topics["val"]) & set(topics["test"])
    for topic in (*topics["val"], *topics["test"]):
        assert f" {re.sub('^(an?|the) ', '', topic.lower())} " not in trained
    assert {len(dialogue["messages"]) for dialogue in script["held_out_dialogues"]("test")} == {5}


@pytest.mark.parametrize("overlays", [[], ["gpu.yaml"]])
def test_the_recipe_is_sound_and_only_its_small_voice_fits_20_mb(overlays):
    configs = [f"--config={EXAMPLE / name}" for name in ("recipe.yaml", *overlays)]
    plan = result(
        "plan", *configs, "--data.train=packaged:train", "--model.backbone.name=HuggingFaceTB/SmolLM2-360M-Instruct"
    )
    assert (2 * plan["trainable_parameters"] < 20e6) == (not overlays)
