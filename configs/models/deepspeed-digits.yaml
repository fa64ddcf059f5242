extends: _launchers.yaml
description: Handwritten digits with DeepSpeed. Needs DeepSpeed on the nodes.
resources: {processes_per_node: 2}
launcher: deepspeed
command: python with_deepspeed.py --data {{ data.digits }} --steps {{ params.steps }}
