extends: _launchers.yaml
description: Handwritten digits with TensorFlow. Needs TensorFlow on the nodes.
resources: {processes_per_node: 2}
launcher: tensorflow
command: python with_tensorflow.py --data {{ data.digits }} --steps {{ params.steps }}
