# The tour's partition of the ten digits, layer by layer.
data: mnist-5k
model: digits-cnn
images_per_class: 60
k: 200
