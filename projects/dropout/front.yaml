# Search the remedies for the front of strong robustness against accuracy.
data: mnist
sampler: tpe
trials: 16
rates: 0
adversarial_epsilons: 0..0.12
l1_penalties: 1e-6..1e-4
epochs: 50
replicates: 3
objectives: [strong_robustness, accuracy]
