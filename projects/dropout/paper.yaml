# The paper's sweep: 13 rates, 100 networks each (figures 5 to 8).
data: mnist
rates: [0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25, 0.275, 0.3]
replicates: 100
