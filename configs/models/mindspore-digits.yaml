description: Handwritten digits with MindSpore through msrun, on the CPU. Needs MindSpore on the nodes.
code: ../../examples/mindspore
data:
  digits: ../../examples/data/digits.csv
params:
  epochs: {default: 10, minimum: 1}
resources: {processes_per_node: 2}
launcher: msrun
command: >-
  python train.py --data {{ data.digits }} --output {{ output_dir }} --epochs {{ params.epochs }}
  {% if resume_from %}--resume {{ resume_from }}{% endif %}
checkpoints: auto
metrics:
  accuracy: {pattern: 'epoch (?P<step>\d+) accuracy (\S+)', goal: max}
