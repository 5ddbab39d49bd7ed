name: skerry

# A worker runs the skerry that is installed where it runs, so there is no code to fetch.
pull: []

deployments:
  - name: default
    entrypoint: skerry.flows.train.train
    parameters: { config: quickstart, overrides: [] }
    work_pool: { name: skerry-cpu }

  - name: default
    entrypoint: skerry.flows.evaluate.evaluate
    parameters: { config: quickstart, overrides: [] }
    work_pool: { name: skerry-cpu }

  - name: default
    entrypoint: skerry.flows.sweep.sweep
    parameters: { config: sweep, overrides: [] }
    work_pool: { name: skerry-cpu }

  - name: default
    entrypoint: skerry.flows.islands.islands
    parameters: { config: islands, overrides: [] }
    work_pool: { name: skerry-cpu }

  - name: default
    entrypoint: skerry.flows.services.inference
    work_pool: { name: skerry-gpu }

  - name: default
    entrypoint: skerry.flows.services.trainer
    work_pool: { name: skerry-gpu }
