# Search for the epsilon that both fools and evades. Add --data.
attacks: fgsm
sampler: tpe
trials: 8
epsilons: 1/255..16/255
k: 2048
objective: evasion_rate
features: selected
