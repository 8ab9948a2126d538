# Search for the most robust rate, at equal training.
data: mnist
sampler: tpe
trials: 20
rates: 0..0.4
epochs: 50
objective: robustness
