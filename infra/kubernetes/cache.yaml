# Models, downloaded once for all jobs. Name a storageClassName if the default cannot be shared between nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: skerry-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
