# The four pairs of classes (figure 2). Add --data.
groups:
  - tench, thunder snake
  - Rhodesian ridgeback, monarch
  - tench, goldfish
  - thunder snake, ringneck snake
laplacian: unnormalised
