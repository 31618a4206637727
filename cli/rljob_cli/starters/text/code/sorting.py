import random
import re

WORDS = {
    "animal": "dog cat horse cow sheep goat pig lion tiger bear wolf fox rabbit mouse deer zebra",
    "food": "bread rice cheese soup pizza pasta cake salad butter honey apple banana carrot potato yogurt pie",
    "tool": "hammer drill wrench shovel axe chisel screwdriver knife rake pliers ladder scissors crowbar spade saw",
}
THINGS = [(word, kind) for kind, words in WORDS.items() for word in words.split()]
HELD_OUT = THINGS[::4]


class Sorting:
    """A multi-turn environment that asks for each word's category, until an answer is wrong or all rounds are done."""

    def __init__(self, rounds: int = 3) -> None:
        self.rounds = rounds

    def reset(self, *, seed: int, options: dict[str, str]) -> tuple[str, dict[str, bool]]:
        """Starts an episode, and returns the first observation and an info dict."""
        things = HELD_OUT if options["split"] == "eval" else [each for each in THINGS if each not in HELD_OUT]
        self.left = random.Random(seed).sample(things, self.rounds)
        return self.ask(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        """Takes the model's reply, and returns (observation, reward, terminated, truncated, info), as in Gymnasium."""
        _, kind = self.left.pop()
        if re.findall("|".join(WORDS), action.lower()) != [kind]:
            return f"No: {kind}.", 0, True, False, {"success": False}
        won = not self.left
        return "All right." if won else self.ask(), 1 / self.rounds, won, False, {"success": won}

    def ask(self) -> str:
        return f"Animal, food or tool? Answer in one word: {self.left[-1][0]}"
