# L1 on the input weights, at equal training.
data: mnist
rates: 0
l1_penalties: [0, 3e-5, 1e-4]
epochs: 50
