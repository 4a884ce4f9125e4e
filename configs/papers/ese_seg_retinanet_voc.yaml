# ESE-Seg on RetinaNet. The paper reports mAP^r 65.9 at IoU .5 and 36.5 at .7 on VOC 2012 val.
# NOT RUN: the dataset and the compute were not available.
#
#   keras-ese train configs/papers/ese_seg_retinanet_voc.yaml --out runs/ese_seg_retinanet_voc
data: $KERAS_ESE_DATA/VOC2012
steps: 27450  # 300 epochs of 1,464 images
codec: {signature: radial, basis: chebyshev, num_coefficients: 20, num_points: 360, center: inner}
model:
  detector: retinanet
  backbone: resnet50
  long_side: 800
  strides: [8, 16, 32, 64, 128]
  width: 256
  head_depth: 4
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0001
batches: {batch_size: 16, crop_size: 800, rotation: 0}
