# All that trainflow needs, in one namespace:
#   kubectl apply --namespace ml -f deploy/kubernetes/role.yaml
# If Airflow runs in the cluster, name its own service account as the subject instead.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trainflow
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trainflow
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainflow}
subjects:
  - {kind: ServiceAccount, name: trainflow}
