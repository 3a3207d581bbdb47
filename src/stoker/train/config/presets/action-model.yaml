task: actions
steps: 4000
batch: 32
data: {height: 32, width: 32}
model: {layers: 2, heads: 4, width: 64, mlp_width: 128, context: 2, patch: 8, codes: 6, code_width: 32, revive_after: 5, commitment: 0.02}
optim: {name: muon, lr: 3e-3, beta2: 0.95, weight_decay: 0.01, schedule: wsd, decay_fraction: 0.6, final_fraction: 0.02}
eval: {every: 1000}
sample: {every: 1000}
