# Weight decay in place of dropout, at equal training.
data: mnist
rates: 0
weight_decays: [0, 1e-5, 1e-4, 1e-3]
epochs: 50
