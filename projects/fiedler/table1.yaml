# Tench against thunder snake (table 1, figure 1). Add --data.
groups: tench, thunder snake
laplacian: unnormalised
