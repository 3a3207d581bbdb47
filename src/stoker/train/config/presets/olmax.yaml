# The reversible mixer, at about the size of `tiny`.
steps: 1000
batch: 12
model: {architecture: olmax, layers: 2, width: 72, context: 64, z_loss: 1e-4}
optim: {name: shampoo, lr: 3e-3, block_size: 144, schedule: wsd, decay_fraction: 0.6, final_fraction: 0.01}
