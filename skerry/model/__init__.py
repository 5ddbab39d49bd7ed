"""Stock transformers models, run over prefix trees so that shared tokens are computed once."""
