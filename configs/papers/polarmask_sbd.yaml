# PolarMask. The paper reports AP 27.7, AP50 50.6 and AP75 25.7 on SBD val. NOT RUN: the dataset and
# the compute were not available.
#
#   keras-ese train configs/papers/polarmask_sbd.yaml --out runs/polarmask_sbd
data: $KERAS_ESE_DATA/sbd
steps: 16869  # 12 epochs of 5,623 images
codec: {signature: radial, basis: samples, num_coefficients: 36, center: centroid}
model:
  detector: polarmask
  backbone: resnet50
  long_side: 1280
  strides: [8, 16, 32, 64, 128]
  width: 256
  head_depth: 4
  shape_loss: polar_iou
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0001
batches: {batch_size: 4, crop_size: 1024, rotation: 0, zoom: 1, color: 0}
