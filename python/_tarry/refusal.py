"""What `torch.compile`, export and `tarry.capture` raise among themselves. Users never see it."""


class Refused(Exception):
    """No tape can do what some code does, so it runs as it is. The text can follow "because"."""

    def __init__(self, why: str, position: int = -1) -> None:
        super().__init__(why.partition("\n")[0])
        self.position = position  # in a graph, of the node that is to be called between programs
