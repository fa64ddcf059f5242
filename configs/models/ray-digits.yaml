extends: _launchers.yaml
description: Handwritten digits with Ray. Needs Ray on the nodes.
launcher: ray
command: python with_ray.py --data {{ data.digits }} --steps {{ params.steps }}
