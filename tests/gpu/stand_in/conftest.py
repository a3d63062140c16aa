import stand_in


def pytest_configure(config):
    """Before the workers start, which would each build it."""
    stand_in.build()
