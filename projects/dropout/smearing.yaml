# Does lowering smearing make a network more robust? At equal training.
data: mnist
rates: 0
smearing_penalties: [0, 0.05, 0.1, 0.3]
epochs: 50
replicates: 20
strong_images: 10000
