# The two pairs of superclasses (figure 3). Add --data.
groups:
  - tench + goldfish, thunder snake + ringneck snake
  - tench + goldfish, Persian cat + Egyptian cat
layers: 15-17
laplacian: unnormalised
