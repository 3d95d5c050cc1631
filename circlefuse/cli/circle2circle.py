def circle2circle() -> None:
    raise NotImplementedError
