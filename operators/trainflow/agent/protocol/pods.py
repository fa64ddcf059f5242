"""What the Kubernetes back end and the programs in its pods agree on.

A pod lives until all its containers have ended, and a sidecar that a site injects never ends. No container can stop
another, and pods get no rights in the API. But the kubelet evicts a whole pod that overfills an `emptyDir` volume, so
trainflow's container does that as it exits.
"""

EXIT_VOLUME = "trainflow-exit"
EXIT_FOLDER = "/var/run/trainflow-exit"
EXIT_FILE = f"{EXIT_FOLDER}/done"
EXIT_VOLUME_BYTES = 1 << 17

ROOM_SECONDS = 6 * 3600
"""How long an attempt waits for a quota, a webhook or nodes that are expected back."""
