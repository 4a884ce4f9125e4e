# ESE-Seg on Faster R-CNN, at reduced size and with the default optimizer. Training takes a few
# minutes on a CPU; docs/papers.md has its score.
#
#   keras-ese train configs/papers/ese_seg_faster_rcnn_nuclei.yaml --out runs/ese_seg_faster_rcnn_nuclei
data: $KERAS_ESE_DATA/nuclei
steps: 800
codec: {signature: radial, basis: chebyshev, num_coefficients: 20, num_points: 360, center: inner}
model:
  detector: faster_rcnn
  backbone: yolo_v8_slim
  pretrained: false
  strides: [4, 8]
  width: 32
  head_depth: 1
  shape_loss: coefficients
  pieces: dilate
  snap_steps: 0
