# The paper's width sweep (figure 4).
data: mnist
rates: 0
widths: [10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]
replicates: 30
epochs: 20
