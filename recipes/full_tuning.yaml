model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/en-fr.csv
  columns: {prompt: en, completion: fr}
  system: Translate into French.
# Every weight is trained, and the output has model/ where it would have adapter/.
lora:
  rank: 0
# Each host takes half of every batch. `simulate` runs both on this machine.
hosts: 2
seed: 42
samples: []
train:
  epochs: 2
  batch_size: 16
  optimizer: adafactor
  weight_decay: 0.01
  deterministic: true
  schedule: step
  warmup: 0
  decay_factor: 0.85
  eval_every: epoch
