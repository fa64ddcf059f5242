apiVersion: onebrain.oneflow.org/v1alpha1
kind: DistributeTrain
metadata:
  name: segmenter
  namespace: vision
  labels:
    team: maps
spec:
  size: 4
  image: {{ TRAINER IMAGE }}
  imagePullPolicy: Always
  masterCmd: cd /src && python3 fit.py --role chief --save_dir=/tmp/weights
  slaveCmd: cd /src && python3 fit.py --role helper
  masterResources:
    limits:
      cpu: 1500m
      memory: 8Gi
      nvidia.com/gpu: 1
  slaveResources:
    limits:
      cpu: 1500m
      memory: 2G
  nodeSelector:
    pool: training
  env:
    - name: TILE
      value: 010
    - name: NODE_NUM
      value: 99
    - name: TILES
      value: /tiles/$(TILE)
  volumeMounts:
    - name: source
      mountPath: /src
  volumes:
    - name: source
      nfs:
        server: {{FILER}}
        path: /export/segmenter
  tolerations:
    - key: dedicated
      operator: Exists
