# ESE-Seg on Faster R-CNN. The paper reports mAP^r 63.4 at IoU .5 and 32.8 at .7 on VOC 2012 val.
# NOT RUN: the dataset and the compute were not available.
#
#   keras-ese train configs/papers/ese_seg_faster_rcnn_voc.yaml --out runs/ese_seg_faster_rcnn_voc
data: $KERAS_ESE_DATA/VOC2012
steps: 27450  # 300 epochs of 1,464 images
codec: {signature: radial, basis: chebyshev, num_coefficients: 20, num_points: 360, center: inner}
model:
  detector: faster_rcnn
  backbone: resnet50
  long_side: 800
  strides: [4, 8, 16, 32]
  width: 256
  head_depth: 1
  anchors: [[45, 23], [32, 32], [23, 45], [91, 45], [64, 64], [45, 91], [181, 91], [128, 128],
            [91, 181], [362, 181], [256, 256], [181, 362]]
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0001
batches: {batch_size: 16, crop_size: 800, rotation: 0}
