# Tables 2 and 3, set 'random'. Add --data and, for DAmageNet, --adversarial.
classes: random
attacks: all
epsilons: 8/255
k: [1000, 2048]
pairs: all
features: selected
negatives: clean
threshold: paper
