apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: recogniser
  namespace: speech
  labels: {kueue.x-k8s.io/queue-name: shared}
spec:
  nprocPerNode: "2"
  runPolicy: {backoffLimit: 5, activeDeadlineSeconds: 7200}
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      template: &pod
        metadata:
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          priorityClassName: research
          imagePullSecrets: [{name: registry}]
          volumes: [{name: audio, persistentVolumeClaim: {claimName: audio}}]
          containers:
            - name: pytorch
              image: registry.example.com/asr:3
              workingDir: /src
              command: [torchrun, --nnodes=$(PET_NNODES), --rdzv_backend, c10d, train.py]
              args: [--corpus, "$(CORPUS)/it's here", --cost, $$5]
              env:
                - {name: CORPUS, value: /audio}
                - {name: HF_TOKEN, value: hunter2}
              volumeMounts: [{name: audio, mountPath: /audio}]
              resources:
                limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
    Worker:
      replicas: 3
      template: *pod
