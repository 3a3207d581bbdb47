task: dynamics
steps: 6000
batch: 16
data: {height: 32, width: 32}
model: {layers: 3, heads: 4, width: 64, mlp_width: 192, context: 3}
optim: {name: muon, lr: 5e-3, beta2: 0.95, weight_decay: 0.01, schedule: wsd, decay_fraction: 0.6, final_fraction: 0.02}
eval: {every: 1000}
checkpoint: {every: 1000}
sample: {every: 3000}
