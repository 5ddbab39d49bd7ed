"""SecRLEnv: episodes at a remote service, whose rewards count only with the grader's signature."""
