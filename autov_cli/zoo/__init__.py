"""Models and rankers by name: the entries, and fetching what they point to."""

DEFAULT_MODEL = "smolvlm-500m"
