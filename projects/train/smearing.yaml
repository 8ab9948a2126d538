# Does lowering smearing make a small CNN more robust?
data: fashion-mnist
module: small_cnn.py:SmallCnn
axes:
  smearing_penalty: [0, 0.3, 3]
epochs: 4
epsilons: [0, 0.025, 0.05, 0.075, 0.1]
