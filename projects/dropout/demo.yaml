# The tour's dropout sweep on 5,000 digits, with its equal-training control.
data: mnist-5k
rates: [0, 0.15, 0.3]
replicates: 6
control_steps: 800
