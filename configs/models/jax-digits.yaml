extends: _launchers.yaml
description: Handwritten digits with JAX. Needs JAX on the nodes.
resources: {processes_per_node: 2}
launcher: jax
command: python with_jax.py --data {{ data.digits }} --steps {{ params.steps }}
