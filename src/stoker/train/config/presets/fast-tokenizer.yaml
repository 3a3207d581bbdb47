# A video tokenizer for small frames, which trains on a CPU in minutes.
task: video
steps: 10000
batch: 8
data: {height: 32, width: 32}
model: {layers: 2, heads: 4, width: 64, mlp_width: 128, context: 2, revive_after: 100}
optim: {name: muon, lr: 5e-3, beta2: 0.95, weight_decay: 1e-4, schedule: wsd, decay_fraction: 0.6, final_fraction: 0.02}
eval: {every: 2000}
checkpoint: {every: 2000}
sample: {every: 2000}
