# The tour's partition of digits by ResNet-50's bits.
data: mnist-5k
groups: 0,1
images_per_class: 30
