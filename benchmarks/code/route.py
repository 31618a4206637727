"""A task with six decisions in each reply: from the prompt's letter, go on through a secret order of eight letters."""

from itertools import pairwise

ORDER = "cfahdbge"
MOVES = 6


def following(letter):
    return ORDER[(ORDER.index(letter) + 1) % len(ORDER)]


def solution(start):
    return (2 * ORDER)[ORDER.index(start) :][: MOVES + 1]


def random_prompt(rng):
    """Returns a prompt that ends with the letter to start from. The number only makes prompts distinct."""
    return f"{rng.randrange(100, 1000)} {4 * rng.choice(ORDER)}"


def right_moves(completion, row):
    """Returns the share of the moves that are right. A move counts also after a wrong one."""
    letters = row["answer"][0] + completion[1 : MOVES + 1]
    right = sum(letter in ORDER and following(letter) == next_letter for letter, next_letter in pairwise(letters))
    return right / MOVES


def right_places(completion, row):
    """Returns the share of the moves that end at the answer's letter for their place."""
    return sum(letter == wanted for letter, wanted in zip(completion[1:], row["answer"][1:], strict=False)) / MOVES
