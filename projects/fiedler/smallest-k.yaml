# Search for the smallest k that still separates. Add --data.
groups: tench, thunder snake
layers: last
sampler: tpe
trials: 30
k: 1..2000
objective: separating_k
direction: min
