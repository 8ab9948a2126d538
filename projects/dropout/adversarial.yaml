# Adversarial training, at equal training.
data: mnist
rates: 0
adversarial_epsilons: [0, 0.05, 0.1]
epochs: 50
