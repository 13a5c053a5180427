"""The text that `train` uses with no `--data`: the language reference that comes with Python."""

from collections.abc import Iterator
from pydoc_data.topics import topics


def demo_documents() -> Iterator[str]:
    """One document for each topic.

    Topics quote each other at length. Each paragraph is kept once only, or the held-out text
    would also be trained on.
    """
    seen: set[str] = set()
    for name in sorted(topics):
        paragraphs = [p for p in dict.fromkeys(topics[name].strip().split("\n\n")) if p not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield "\n\n".join(paragraphs)
