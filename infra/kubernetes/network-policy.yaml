# torch.distributed's ports have no authentication, so only jobs may connect to jobs.
# Services take whichever ports are free, so none is named.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: skerry-jobs
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: skerry-job
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: skerry-job
