extends: _launchers.yaml
description: Handwritten digits with accelerate. Needs accelerate on the nodes.
resources: {processes_per_node: 2}
launcher: accelerate
command: python with_accelerate.py --data {{ data.digits }} --steps {{ params.steps }}
