extends: _launchers.yaml
description: Handwritten digits with Lightning. Needs Lightning on the nodes.
resources: {processes_per_node: 2}
command: python with_lightning.py --data {{ data.digits }} --steps {{ params.steps }}
