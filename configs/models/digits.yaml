description: Handwritten digits with PyTorch DDP, on the CPU
code: ../../examples/digits
data:
  digits: ../../examples/data/digits.csv
params:
  steps: {default: 600, minimum: 1, description: Optimizer steps}
  learning_rate: {default: 0.05, minimum: 0, maximum: 1, description: Step size of SGD}
resources: {processes_per_node: 2}
command: >-
  python train.py --data {{ data.digits }} --output {{ output_dir }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% elif start_from %}--weights {{ start_from }}{% endif %}
checkpoints: {format: torch, keep: 2}
outputs: [evaluation.json]
metrics:
  accuracy: {pattern: 'step (?P<step>\d+) .* accuracy (\S+)', goal: max}
  loss: {pattern: 'step (?P<step>\d+) loss (\S+)', goal: min}
promote: {metric: accuracy, threshold: 0.95}
