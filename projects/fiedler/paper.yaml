# All six comparisons at every layer. Add --data.
groups:
  - tench, thunder snake
  - Rhodesian ridgeback, monarch
  - tench, goldfish
  - thunder snake, ringneck snake
  - tench + goldfish, thunder snake + ringneck snake
  - tench + goldfish, Persian cat + Egyptian cat
laplacian: unnormalised
