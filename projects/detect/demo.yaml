# The tour's two detectors of attacks on digits.
data: mnist-5k
model: digits-cnn
images_per_class: 60
attacks: [fgsm, ddn]
epsilons: 0.08
ddn_steps: 10
k: 200
