"""A reward that gives nearly every group signal, so that neither trainer can skip work."""


def digit_share(completions, **kwargs):
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]
