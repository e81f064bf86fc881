"""Write rules: how question-answer pairs become fast weights."""
