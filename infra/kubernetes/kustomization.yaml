# Workers for both pools, and what their jobs need. Prefect, MLflow and S3 are yours to provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: skerry

resources:
  - namespace.yaml
  - access.yaml
  - cache.yaml
  - network-policy.yaml
  - workers.yaml

# Where you pushed the cpu target.
images:
  - name: skerry
    newName: images.example/skerry
    newTag: cpu

# Every job's environment, with the Secret "skerry". Add AWS_ENDPOINT_URL for an S3 server of your own.
configMapGenerator:
  - name: skerry
    literals:
      - PREFECT_API_URL=http://prefect.example:4200/api
      - MLFLOW_TRACKING_URI=http://mlflow.example:5000
      - SKERRY_STORE=s3://YOUR_BUCKET/runs
      - AWS_DEFAULT_REGION=us-east-1
    options:
      disableNameSuffixHash: true # the job template names it
