def letters(completions, **kwargs):
    return [sum(c.isascii() and c.isalpha() for c in text) / 6 for text in completions]
