description: A small ResNet on handwritten digits with PyTorch, on the CPU, saved through torch.distributed.checkpoint
code: ../../examples/resnet
data:
  digits: ../../examples/data/digits.csv
params:
  steps: {default: 120, minimum: 1, description: Optimizer steps}
  learning_rate: {default: 0.003, minimum: 0, description: Peak step size of AdamW}
resources: {processes_per_node: 2}
command: >-
  python train.py --data {{ data.digits }} --output {{ output_dir }}
  --steps {{ params.steps }} --learning-rate {{ params.learning_rate }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  accuracy: {pattern: 'step (?P<step>\d+) .* accuracy (\S+)', goal: max}
