# Jobs run users' reward code, so their account may do nothing in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: skerry-job
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: skerry-worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: skerry-worker
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: skerry-worker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: skerry-worker
subjects:
  - kind: ServiceAccount
    name: skerry-worker
