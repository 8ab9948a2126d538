# The tour's detection of attacks on digits.
data: mnist-5k
images_per_class: 3
attacks: [fgsm, pgd]
epsilons: 8/255
pgd_steps: 5
k: 1000
features: selected
negatives: clean
threshold: paper
