"""Each user's best items out of a whole catalogue, and how good those lists are."""
