"""Made-up rows in Criteo's format."""

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def make_rows(count):
    """I1 is the row's number, C1 is unique to the row, and I3 and C26 are often missing."""
    return [
        [
            str(row % 2),
            str(row),
            "-1",
            "" if row % 3 == 0 else "260",
            *["4"] * 10,
            f"{row:08x}",
            *[f"{row % 5:08x}"] * 24,
            "" if row % 2 == 0 else "12e34567",
        ]
        for row in range(count)
    ]


def as_text(rows, separator="\t", newline="\n"):
    return "".join(separator.join(row) + newline for row in rows)
