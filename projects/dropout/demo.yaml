# The tour's dropout sweep, on 5,000 digits.
data: mnist-5k
rates: [0, 0.05, 0.1]
replicates: 5
