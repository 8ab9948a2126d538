# RDMs of bits and of the latent embedding (figure 4). Add --data.
classes: random
attacks: [fgsm, pgd]
epsilons: 8/255
k: 2048
pairs: all
features: selected
negatives: clean
threshold: paper
