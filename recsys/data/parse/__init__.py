"""Raw cells as numbers, id hashes and times."""
