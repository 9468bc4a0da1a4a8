import os


def crash(*_):
    os._exit(1)
