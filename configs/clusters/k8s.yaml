# Kubernetes, reached in-cluster or by KUBECONFIG. Set `namespace`, and name a ReadWriteMany claim.
type: kubernetes
namespace: ml
image: python:3.12-slim
root: /trainflow
storage: {persistentVolumeClaim: {claimName: ml}}
