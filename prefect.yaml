name: skerry

# The worker runs the skerry that is installed where it runs, so there is no code to fetch.
pull: []

deployments:
  - name: default
    description: Train a model, or resume the run that the config names.
    entrypoint: skerry.flows.train.train
    parameters:
      config: quickstart
    work_pool:
      name: skerry-cpu
