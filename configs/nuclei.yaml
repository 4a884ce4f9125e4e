# The `nuclei` preset. Training takes about 35 minutes on one core; docs/results.md has its scores.
# The second run teaches the model to ignore artifacts.
#
#   keras-ese train configs/nuclei.yaml --out runs/base
#   keras-ese train configs/nuclei.yaml --out runs/nuclei --set start_from=runs/base \
#       --set steps=600 --set learning_rate=0.0005 --set artifacts=0.7
#   cp runs/nuclei/model.keras keras_ese/presets/nuclei.keras
data: $KERAS_ESE_DATA/nuclei
steps: 20000
model: {pretrained: false}
batches: {artifacts: 0}
