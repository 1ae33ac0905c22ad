"""Templates of our own with the traits of published ones: reasoning, dates, and awkward system turns."""

from dataclasses import replace

import pytest

from tests.support import exchange, speech
from tests.support.language_models import saved_backbone
from tests.support.modules import build_drvoice, build_prime, drvoice_batch
from tests.support.speech_models import prime_model
from voicegraft.backbones import CausalLMBackbone, Passage
from voicegraft.backbones.conformance import check_backbone
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import ContextFull
from voicegraft.generation import ReplyOptions

TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
TEMPLATES = {
    # As Qwen3: the empty reasoning that switches thinking off is left out of earlier turns.
    "thinks unless told": TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}",
    # As DeepSeek-R1's distillations.
    "always thinks": TURNS + "<think>",
    # As Llama 3.2 and Granite 3.3.
    "has the date": "{{ strftime_now('%d %B %Y') }}" + TURNS,
    # As Gemma 2.
    "refuses a system turn": "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TURNS,
    # As Mistral-Nemo.
    "moves the system turn": (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}<|end|>"
        "{% endfor %}<|assistant|>"
    ),
}
FIRST = "<|user|>a<|end|><|assistant|>b<|end|>"
RENDERED = {
    "thinks unless told": f"<|system|>S<|end|>{FIRST}<|user|>c<|end|><|assistant|><think></think>",
    "always thinks": f"<|system|>S<|end|>{FIRST}<|user|>c<|end|><|assistant|><think>\n</think>\n\n",
    "has the date": f"01 January 2025<|system|>S<|end|>{FIRST}<|user|>c<|end|><|assistant|>",
    "refuses a system turn": "<|user|>S\n\na<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>",
    "moves the system turn": f"{FIRST}<|user|>Sc<|end|><|assistant|>",
}
OPTIONS = ReplyOptions(max_text_tokens=6, max_seconds=0.3, system="Be brief.")


@pytest.fixture(scope="module")
def backbone_with(tmp_path_factory):
    folders = {name: saved_backbone(tmp_path_factory.mktemp(name), name).name for name in ("qwen3", "gemma2")}
    return lambda trait, architecture="qwen3": CausalLMBackbone(folders[architecture], chat_template=TEMPLATES[trait])


@pytest.mark.parametrize("trait", TEMPLATES)
def test_turn_by_turn_the_model_reads_what_its_template_writes(backbone_with, trait):
    backbone = backbone_with(trait)
    history = [Turn("system", "S"), Turn("user", "a"), Turn("assistant", "b"), Turn("user", "c")]
    assert backbone.tokenizer.decode(Passage.join(backbone.read(history)).token_ids) == RENDERED[trait]
    check_backbone(backbone)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])  # the second one's cache cannot be rewound
@pytest.mark.parametrize("trait", TEMPLATES)
def test_a_conversation_has_the_untouched_models_text_at_every_turn(backbone_with, trait, architecture):
    model = prime_model(build_prime(backbone=backbone_with(trait, architecture)))
    conversation, history = model.conversation(OPTIONS), [Turn("system", OPTIONS.system)]
    letters = model.backbone.reply_ids("abcdefghijklmnopqrstuvwxyz")[:-1]
    logits_seen = []

    def choose_a_letter(logits):  # random bytes would not survive as a history's text
        logits_seen.append(logits.clone())
        return letters[int(logits[letters].argmax())]

    conversation.choose_text = choose_a_letter
    for number, words in enumerate(["one", "two", "three", "four", "five", "six"]):
        history.append(Turn("user", words))
        if number in (2, 3):
            history.append(Turn("assistant", "told"))
            conversation.recall(*history[-2:])
            continue
        logits_seen.clear()
        reply = conversation.reply(words)
        native = model.backbone.chat.render([(turn.role, turn.content) for turn in history])
        prompt = model.backbone.tokenizer(native, add_special_tokens=False, return_tensors="pt").input_ids
        assert reply.prompt_tokens == prompt.shape[1]
        assert logits_seen[0].tolist() == pytest.approx(model.backbone.model(prompt).logits[0, -1].tolist(), abs=1e-3)
        history.append(Turn("assistant", reply.text))


def test_a_refused_turn_leaves_a_rewritten_history_as_it_was(backbone_with):
    model = prime_model(build_prime(backbone=backbone_with("thinks unless told")))
    model.backbone.max_positions = 200
    disturbed, plain = (model.conversation(replace(OPTIONS, system=None)) for _ in range(2))
    for conversation in (disturbed, plain):
        conversation.reply("one")
    with pytest.raises(ContextFull):
        disturbed.reply("long " * 40)
    assert disturbed.reply("two").text_ids == plain.reply("two").text_ids


@pytest.mark.parametrize("trait", TEMPLATES)
def test_drvoice_gets_its_instruction_once_and_no_block_of_reasoning(backbone_with, trait):
    module = build_drvoice("T2M", llm=backbone_with(trait))
    batch = drvoice_batch(module, [exchange("a", "b", speech(2, codebooks=2))] * 2)
    text = module.parts.llm.tokenizer.decode([token for token in batch.inputs.token_ids.tolist() if token < 260])
    assert text.count("Read. Reply aloud.") == 1 and "</think>" not in text
