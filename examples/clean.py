"""A filter of your own: corpus filter --python examples/clean.py:clean --where "digit_share < 0.3" """

import re

FOOTER = re.compile(r"^(Share this|Read more|Advertisement)\b.*\n?", re.MULTILINE)


def clean(document):
    """Drop pages behind a paywall, cut lines of boilerplate, and measure how much of the rest is digits."""
    if "subscribe to continue reading" in document.text.lower():
        return "paywall"
    document.text = FOOTER.sub("", document.text)
    document.columns["digit_share"] = sum(map(str.isdigit, document.text)) / max(len(document.text), 1)
    document.columns["secure"] = str(document.fields.get("url")).startswith("https:")
    return document
