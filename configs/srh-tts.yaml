# Overlay for a DrVoice recipe: train a small LM as a text-to-speech model that then starts the Speech Refined Head.
# Set model.llm to the LM that the main recipe names as speech_head_lm, and give the finished run to its --init_from.
model:
  init_args:
    patterns: {S2M: 0, S2T: 0, T2M: 1, T2T: 0, STC: 0, SAC: 0, SUC: 0}
    frozen: [encoder, adapter]
    group_size: 1
    text_lead: 10
    head_kind: parallel
    head_inputs: {history_scale: 1}
    speech_head: {width: null}
    speech_head_lm: null
    text_conditioning: false
stages:
  learn: null
  refine: null
  tts: {passes: 1, lr: 1.0e-4, final_lr: 1.0e-5, decay: cosine}
cocktail: {stage: null}
