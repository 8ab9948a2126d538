# Tables 2 and 3, set 'broad'. Add --data and, for DAmageNet, --adversarial.
classes: broad
attacks: all
epsilons: 8/255
k: [1000, 2048]
pairs: all
features: selected
negatives: clean
threshold: paper
