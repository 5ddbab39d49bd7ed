# A worker only submits Jobs and watches them, so the GPU pool's needs no GPU, and both fit one pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: skerry-workers
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: skerry-workers
  template:
    metadata:
      labels:
        app.kubernetes.io/component: skerry-workers
    spec:
      serviceAccountName: skerry-worker
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - &worker
          name: cpu
          image: skerry
          # A pool that the worker made itself would have Prefect's template, not skerry's.
          args: [prefect, worker, start, --pool=skerry-cpu, --no-create-pool-if-not-found]
          env:
            - name: PREFECT_API_URL
              valueFrom:
                configMapKeyRef: { name: skerry, key: PREFECT_API_URL }
            - name: PREFECT_API_AUTH_STRING
              valueFrom:
                secretKeyRef: { name: skerry, key: PREFECT_API_AUTH_STRING, optional: true }
            - name: PREFECT_API_KEY
              valueFrom:
                secretKeyRef: { name: skerry, key: PREFECT_API_KEY, optional: true }
            # Without these four, the worker writes its credentials into every Job.
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: skerry }
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING }
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_NAME, value: skerry }
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_KEY, value: PREFECT_API_KEY }
            # By default it watches the whole cluster, which its Role does not allow.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
        - <<: *worker
          name: gpu
          args: [prefect, worker, start, --pool=skerry-gpu, --no-create-pool-if-not-found]
