"""Has PyInstaller bundle our shell files. By itself, it takes only Python modules."""

from pathlib import Path

_ROOT = Path(__file__).parents[3]
_FILES = [*_ROOT.glob("cuprum/_*/**/*.sh"), *_ROOT.glob("cuprum/_*/**/*.bash")]
datas = [(str(file), str(file.parent.relative_to(_ROOT))) for file in _FILES]
"""PyInstaller reads this name: each file, and its folder in the bundle."""
