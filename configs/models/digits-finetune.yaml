# Pre-train, then fine-tune: this runs by itself each time that a run of `digits` is promoted.
extends: digits.yaml
description: Fine-tunes the best digits model, whenever there is a new one
schedule: {assets: [digits]}
data:
  pretrained: {model: digits, checkpoint: best}
params:
  steps: {default: 200}
  learning_rate: {default: 0.005}
command: >-
  python train.py --data {{ data.digits }} --output {{ output_dir }} --weights {{ data.pretrained }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
