"""Draws one progress bar inside another, with messages between them."""

from tqdm import tqdm, trange

for n in trange(3, desc="outer", mininterval=0):
    for _ in trange(200, desc="inner", mininterval=0, miniters=1, leave=False):
        pass
    tqdm.write(f"finished {n}")
