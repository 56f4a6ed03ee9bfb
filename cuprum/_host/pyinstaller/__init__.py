"""Lets PyInstaller find our hook, through an entry point in ``pyproject.toml``."""


def hook_directories() -> list[str]:
    return list(__path__)
