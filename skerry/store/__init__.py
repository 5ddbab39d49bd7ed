"""The run store. It is the truth about a run; Prefect and MLflow are views of it."""
