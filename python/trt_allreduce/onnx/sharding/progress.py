"""A progress bar on stderr, which shows only on a terminal and once a step has taken a second."""

from functools import partial

from tqdm import tqdm

bar = partial(tqdm, leave=False, delay=1, disable=None)
