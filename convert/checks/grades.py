"""What a measured quality means for someone who uses the file."""

from typing import NamedTuple


class Grade(NamedTuple):
    name: str
    below: float  # of mean KL divergence
    meaning: str


DAMAGED = Grade("damaged", float("inf"), "expect wrong or broken answers")
GRADES = (
    Grade("excellent", 0.01, "you are unlikely to notice any difference from the source"),
    Grade("good", 0.05, "the wording differs now and then, and answers are rarely worse"),
    Grade("fair", 0.15, "expect more slips in code, maths and rare facts"),
    Grade("poor", 0.5, "it is clearly weaker than the source"),
    DAMAGED,
)
_MOST_PERPLEXITY = 2  # times the source's


def grade_of(kl_mean: float, perplexity: float, source_perplexity: float) -> Grade:
    if perplexity >= _MOST_PERPLEXITY * source_perplexity:
        return DAMAGED
    return next((grade for grade in GRADES if kl_mean < grade.below), DAMAGED)


def explanation(grade: Grade) -> str:
    """The grade's name, its place on the scale, and its meaning."""
    if grade is DAMAGED:
        scale = f"mean KL of {GRADES[-2].below} or more, or twice the source's perplexity"
    else:
        scale = f"mean KL under {grade.below}"
    return f"{grade.name} ({scale}): {grade.meaning}"
