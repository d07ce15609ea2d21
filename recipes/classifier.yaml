task: classify
model: distilbert/distilbert-base-uncased
data:
  path: data/intents.csv
  eval: 0.2
# Each host takes half of every batch. `simulate` runs both on this machine.
hosts: 2
seed: 42
train:
  epochs: 4
  batch_size: 8
  deterministic: true
  schedule: step
  warmup: 0
  decay_factor: 0.85
  eval_every: epoch
  save_every: epoch
track: [tensorboard]
