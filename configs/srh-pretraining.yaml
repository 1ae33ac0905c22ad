# Overlay for a DrVoice recipe: pre-train the Speech Refined Head on T2M, with the rest frozen.
# Point --data.train at text-to-speech shards (the paper: 100k hours), and give the finished run to --init_from.
model:
  init_args:
    patterns: {S2M: 0, S2T: 0, T2M: 1, T2T: 0, STC: 0, SAC: 0, SUC: 0}
    frozen: [encoder, adapter, grouping, llm]
stages:
  learn: null
  refine: null
  srh: {passes: 1, lr: 1.0e-4, final_lr: 1.0e-5, decay: cosine}
cocktail: {stage: null}
