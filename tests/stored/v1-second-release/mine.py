class Share:
    def __init__(self, every: int = 2, header: str = ""):
        self.every = every

    def __call__(self, completion_ids):
        return [sum(token % self.every == 0 for token in ids) / len(ids) for ids in completion_ids]


class Echo:
    def reset(self, number):
        self.left = 1 + number % 2

    def step(self, text):
        self.left -= 1
        return " again", sum(map(ord, text)) % 7 / 7, self.left == 0
