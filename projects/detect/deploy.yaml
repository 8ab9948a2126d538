# One detector for all attacks, as an MLflow model. Add --data.
features: stability
attacks: [fgsm, pgd, apgd, ddn]
epsilons: [2/255, 8/255]
one_detector: true
