"""Writes the pages of the generators named on the command line, or of all of them."""

import sys

from docs.generate import DOCS, generators

known = generators()
if unknown := sorted(set(sys.argv[1:]) - set(known)):
    sys.exit(f"Unknown generator {unknown[0]!r}. Choose from: {', '.join(known)}.")
for name in sys.argv[1:] or known:
    for path, text in known[name].pages().items():
        (DOCS / path).parent.mkdir(exist_ok=True)
        (DOCS / path).write_text(text, encoding="utf-8")
