# The sweep as the paper's prose describes it.
data: mnist
protocol: described
replicates: 100
